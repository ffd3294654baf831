#include "ops/repack/repack.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "samebits/text.h"
#include "ops/kernels.h"
#include "ops/repack/gpu/config.h"

namespace samebits::ops::repack {

// Outside the anonymous namespace, for `Gpu::function` to find.
static Kernel kernel_of(const Config& config) {
  return {
      .name = concat("repack_", 8 * config.element_bytes, "bit"),
      .header = "ops/repack/gpu/repack.cuh",
      .expression = concat("samebits::ops::repack::kernel<samebits::ops::repack::Config{", config.element_bytes, "}>")};
}

namespace {

constexpr i64 max_blocks = 1 << 20;  // beyond this, a block takes several tiles

bool needs_copy(const View4& view) {
  return !runtime::tma_can_address(view) && std::ranges::find(view.shape, 0) == std::end(view.shape);
}

/// The view, with only the first index of each broadcast axis. The last axis has to be written out in full.
View4 distinct(View4 view) {
  for (int axis = 0; axis < 3; ++axis) {
    if (view.stride[axis] == 0) view.shape[axis] = 1;
  }
  return view;
}

struct Copy {
  View4 view;
  i64 bytes = 0;
};

/// Row-major, with rows padded to 16 bytes.
Copy lay_out(const View4& view, std::byte* at) {
  const int size = size_of(view.dtype);
  const View4 stored = distinct(view);
  View4 copy = view;
  copy.data = at;
  copy.stride[3] = 1;
  i64 elements = round_up<i64>(view.shape[3], 16 / size);
  for (int axis = 2; axis >= 0; --axis) {
    copy.stride[axis] = view.stride[axis] == 0 ? 0 : elements;
    elements *= stored.shape[axis];
  }
  return {copy, elements * size};
}

/// Moves to axis 2 the axis that tiles best: one that is denser than the last, or else the longest.
Params plan(const View4& from, const View4& to) {
  Params params = {.from = distinct(from), .to = distinct(to)};
  const i64* shape = params.from.shape;
  int densest = 3;
  for (int axis = 0; axis < 3; ++axis) {
    if (shape[axis] > 1 && (shape[densest] == 1 || std::abs(from.stride[axis]) < std::abs(from.stride[densest]))) {
      densest = axis;
    }
  }
  params.read_along_rows = densest == 3;
  const auto rows = params.read_along_rows ? std::max_element(shape, shape + 3) - shape : densest;
  for (View4* view : {&params.from, &params.to}) {
    std::swap(view->shape[2], view->shape[rows]);
    std::swap(view->stride[2], view->stride[rows]);
  }
  return params;
}

}  // namespace

std::size_t workspace_bytes(const View4& view) { return needs_copy(view) ? lay_out(view, nullptr).bytes : 0; }

void list_kernels(const View4& view, std::vector<Kernel>& kernels) {
  if (!needs_copy(view)) return;
  Kernel kernel = kernel_of({size_of(view.dtype)});
  if (std::ranges::find(kernels, kernel) == kernels.end()) kernels.push_back(std::move(kernel));
}

View4 addressable(const runtime::Gpu& gpu, const View4& view, std::byte*& workspace) {
  if (!needs_copy(view)) return view;
  const Copy copy = lay_out(view, workspace);
  const Params params = plan(view, copy.view);
  const i64 blocks = lesser(params.tiles(), max_blocks);
  gpu.launch(gpu.function(Config{size_of(view.dtype)}), {.blocks = static_cast<int>(blocks), .threads = threads},
             &params);
  workspace += copy.bytes;
  return copy.view;
}

void add_representatives(std::vector<Kernel>& kernels) {
  for (const DType type : {DType::bf16, DType::e4m3}) kernels.push_back(kernel_of({size_of(type)}));
}

}  // namespace samebits::ops::repack
