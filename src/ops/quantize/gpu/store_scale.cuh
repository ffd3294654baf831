#pragma once

#include "device/ptx/convert.cuh"
#include "ops/quantize/common/block_scale.h"

namespace samebits::ops::quantize {

/// Writes what `block_scale` gave, which `Type` holds exactly.
template <DType Type>
SB_INLINE void store_scale(void* scales, i64 index, float scale) {
  if constexpr (Type == DType::f32) static_cast<float*>(scales)[index] = scale;
  if constexpr (Type == DType::e8m0) static_cast<u8*>(scales)[index] = e8m0_code(scale);
  if constexpr (Type == DType::e4m3) static_cast<u8*>(scales)[index] = static_cast<u8>(ptx::pack_pair<Type>(scale, 0));
}

}  // namespace samebits::ops::quantize
