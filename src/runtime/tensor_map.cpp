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

/// From the view's first byte to its last.
i64 span_bytes(const View4& view) {
  i64 elements = 1;
  for (int axis = 0; axis < 4; ++axis) elements += (view.shape[axis] - 1) * view.stride[axis];
  return elements * size_of(view.dtype);
}

/// On Blackwell the driver sets a bit that makes the TMA unit fault now and then, if the tensor has gaps and lies in an
/// allocation under 128 KiB. NVIDIA's workaround is to clear it. The allocation is unknown here, so as in CUTLASS the
/// view's span decides. Every driver gets this, since those for CUDA 13.2 and 13.3 are reported to have the fault too.
void mend(TensorMap& map, const View4& view) {
  if (span_bytes(view) < i64{128} << 10) map.opaque[1] &= ~(u64{1} << 21);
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
  // The entry stays as the driver made it, so it doesn't matter what a move does to the mended bit.
  TensorMap map = entry.map;
  if (layout.arch->small_map_fault) mend(map, view);
  return map;
}

}  // namespace samebits::runtime
