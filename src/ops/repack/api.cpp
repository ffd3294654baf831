#include "ops/repack/repack.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "ops/repack/gpu/config.h"

namespace samebits::ops::repack {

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

/// Row-major, with rows padded to 16 bytes.
View4 copy_in_workspace(const View4& view, runtime::Plan& plan) {
  const int size = size_of(view.dtype);
  const View4 stored = distinct(view);
  View4 copy = view;
  copy.stride[3] = 1;
  i64 elements = round_up<i64>(view.shape[3], 16 / size);
  for (int axis = 2; axis >= 0; --axis) {
    copy.stride[axis] = view.stride[axis] == 0 ? 0 : elements;
    elements *= stored.shape[axis];
  }
  copy.data = plan.take(elements * size);
  return copy;
}

/// Moves to axis 2 the axis that tiles best: one that is denser than the last, or else the longest.
Params params_for(const View4& from, const View4& to) {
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

View4 addressable(const View4& view, runtime::Plan& plan) {
  if (!needs_copy(view)) return view;
  const View4 copy = copy_in_workspace(view, plan);
  const Params params = params_for(view, copy);
  const i64 blocks = lesser(params.tiles(), max_blocks);
  plan.launch(Config{size_of(view.dtype)}, {.blocks = static_cast<int>(blocks), .threads = threads}, params);
  return copy;
}

void list_representatives(runtime::Plan& plan) {
  for (const int bytes : {2, 1}) plan.list(Config{bytes});
}

}  // namespace samebits::ops::repack
