#include "common/fail.h"
#include "runtime/driver.h"
#include "runtime/gpu.h"

namespace samebits::runtime {
namespace {

/// The TMA unit only moves bits, so an element's size is all that it needs to know.
cu::Element element_of(int bytes) {
  switch (bytes) {
    case 1: return cu::Element::bytes1;
    case 2: return cu::Element::bytes2;
    case 4: return cu::Element::bytes4;
    default: return cu::Element::bytes8;
  }
}

cu::Swizzle swizzle_of(int row_bytes) {
  switch (row_bytes) {
    case 32: return cu::Swizzle::bytes32;
    case 64: return cu::Swizzle::bytes64;
    case 128: return cu::Swizzle::bytes128;
    default: return cu::Swizzle::none;
  }
}

Dims dims_of(const auto& values) { return {values[0], values[1], values[2], values[3]}; }

}  // namespace

// A member, though it reads no field: the driver needs the context that a Gpu holds current.
TensorMap Gpu::tensor_map(const View4& view, const std::array<int, 4>& box, int l2_fetch_bytes) const {
  const int bytes = size_of(view.dtype);
  // An axis of extent 1 is never stepped along, but the driver still checks its stride.
  const i64 any_stride = round_up<i64>(view.shape[3] * bytes, 16);

  // The driver lists axes from the innermost, and takes no stride for that one.
  u64 extents[4];
  u64 strides[4];
  u32 box_extents[4];
  constexpr u32 steps[4] = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    const int axis = 3 - i;
    extents[i] = view.shape[axis];
    strides[i] = view.shape[axis] > 1 ? view.stride[axis] * bytes : any_stride;
    box_extents[i] = box[axis];
  }

  TensorMap map;
  const int code = cu::driver().encode_tensor_map.unchecked(
      &map, element_of(bytes), 4, view.data, extents, strides + 1, box_extents, steps, cu::Interleave::none,
      swizzle_of(box[3] * bytes), l2_fetch_bytes == 256 ? cu::L2Promotion::bytes256 : cu::L2Promotion::bytes128,
      cu::Fill::zeros);
  if (code != 0) {
    const std::string what = concat("encoding a tensor map for ", view.dtype, ' ', dims_of(view.shape), " at ",
                                    view.data, " with strides ", dims_of(view.stride), " and box ", dims_of(box));
    cu::fail_call(what.c_str(), code);
  }
  return map;
}

}  // namespace samebits::runtime
