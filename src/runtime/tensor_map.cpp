#include <array>

#include "runtime/driver.h"
#include "runtime/gpu.h"
#include "samebits/text.h"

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

TensorMap encode(const View4& view, const std::array<int, 4>& box, int l2_fetch_bytes) {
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

/// All that a map depends on but its address.
struct Layout {
  std::array<i64, 4> shape;
  std::array<i64, 4> stride;
  std::array<int, 4> box;
  int element_bytes;  // never 0, so an unused entry matches nothing
  int l2_fetch_bytes;
  const Architecture* arch;

  bool operator==(const Layout&) const = default;

  [[nodiscard]] u64 hash() const {
    u64 mixed = 0;
    for (int axis = 1; axis < 4; ++axis) {
      mixed = (mixed + shape[axis] + (u64{static_cast<u32>(box[axis])} << 24)) * 0x9e3779b97f4a7c15;
    }
    return (mixed + stride[1] + stride[2]) * 0x9e3779b97f4a7c15 >> 48;
  }
};

}  // namespace

// A model has many tensors and few layouts, and the driver moves a map in a quarter of the time that it takes to encode
// one. So each thread keeps a map of each recent layout.
TensorMap Gpu::tensor_map(const View4& view, const std::array<int, 4>& box, int l2_fetch_bytes) const {
  struct Entry {
    TensorMap map;
    Layout layout;
  };
  thread_local std::array<Entry, 64> recent = {};

  const Layout layout = {
      std::to_array(view.shape), std::to_array(view.stride), box, size_of(view.dtype), l2_fetch_bytes, traits().arch};
  Entry& entry = recent[layout.hash() % recent.size()];
  if (entry.layout != layout || cu::driver().move_tensor_map.unchecked(&entry.map, view.data) != 0) {
    entry = {encode(view, box, l2_fetch_bytes), layout};
  }
  return entry.map;
}

}  // namespace samebits::runtime
