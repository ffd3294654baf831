#include <algorithm>
#include <array>
#include <cstdlib>

#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {

Walk plan_walk(const Dims& shape, const Dims& from_strides, const Dims& to_strides) {
  static_assert(std::extent_v<decltype(Walk::axes)> == Dims::max_rank);
  std::array<Axis, Dims::max_rank> axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 0) return {.axes = {}, .rows = 0};
    if (shape[axis] > 1) axes[axis] = {shape[axis], from_strides[axis], to_strides[axis]};
  }
  // A broadcast axis goes last, since no run along it is dense.
  std::ranges::sort(axes, {}, [](const Axis& axis) { return static_cast<u64>(std::abs(axis.to_stride)) - 1; });

  Walk walk;
  for (const Axis& axis : axes) {
    if (axis.extent == 1) continue;
    Axis& last = walk.axes[walk.rank - 1];
    if (last.extent == 1) {
      last = axis;
    } else if (axis.from_stride == last.from_stride * last.extent && axis.to_stride == last.to_stride * last.extent) {
      last.extent *= axis.extent;
    } else {
      walk.axes[walk.rank++] = axis;
    }
  }
  for (int axis = 1; axis < walk.rank; ++axis) walk.rows *= walk.axes[axis].extent;
  return walk;
}

}  // namespace samebits::ops::quantize
