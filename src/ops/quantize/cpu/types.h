// Turns element types into template arguments, so that a conversion in a loop folds to a few instructions.
#pragma once

#include <type_traits>

#include "samebits/dtype.h"

namespace samebits::ops::quantize {

/// Calls `visit` with `type`, which is among `Types`, as a constant.
template <DType... Types>
void with_type(DType type, const auto& visit) {
  ((type == Types ? visit(std::integral_constant<DType, Types>()) : void()), ...);
}

void with_values_type(DType type, const auto& visit) { with_type<DType::bf16, DType::f16, DType::f32>(type, visit); }

}  // namespace samebits::ops::quantize
