#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "common/blocks.h"
#include "ops/quantize/problem.h"

namespace samebits::ops::quantize {
namespace {

/// A cell's extent along one axis of the tensors.
struct Side {
  int axis = -1;  // -1 for none
  i64 extent = 1;
};

/// How many values along `axis` share a scale, or 0 if all do.
int sharing(const BlockProblem& problem, int axis) {
  if (axis == problem.axis) return block_length(problem.format);
  return axis >= problem.values.rank() - 2 ? block_rows(problem.format) : 1;
}

/// An axis of one element may have any stride, which must not enter a product.
Offsets strides_of(const BlockProblem& problem, int axis) {
  const auto stride = [&](const TensorView& view) { return view.shape[axis] > 1 ? view.strides[axis] : 0; };
  return {.values = stride(problem.values), .data = stride(problem.data), .scale = stride(problem.scale)};
}

/// A cell is whole blocks' worth of `axis`, or a power-of-two part of one block.
CellAxis cut_axis(const BlockProblem& problem, int axis, Side length, Side rows) {
  const i64 side = axis == length.axis ? length.extent : axis == rows.axis ? rows.extent : 1;
  const i64 extent = problem.values.shape[axis];
  if (side == 0) return {};  // an empty row still has its scale

  CellAxis result = {.count = ceil_div(extent, side), .step = {}};
  const auto missing = static_cast<short>(result.count * side - extent);
  (axis == length.axis ? result.missing_length : result.missing_rows) = missing;
  if (result.count <= 1) return result;

  const Offsets strides = strides_of(problem, axis);
  const i64 shared = greater(sharing(problem, axis), 1);
  result.step = {.values = side * strides.values,
                 .data = side / (axis == problem.axis ? packing(problem.format) : 1) * strides.data,
                 .scale = ceil_div(side, shared) * strides.scale};
  result.scale_shift = std::countr_zero(static_cast<u64>(ceil_div(shared, side)));
  return result;
}

bool is_whole(const CellAxis& axis) { return axis.missing_length == 0 && axis.missing_rows == 0; }

bool continues(const CellAxis& inner, const CellAxis& outer) {
  const i64 scales = inner.count >> inner.scale_shift;
  return is_whole(inner) && is_whole(outer) && outer.scale_shift == 0 && scales << inner.scale_shift == inner.count &&
         outer.step.values == inner.step.values * inner.count && outer.step.data == inner.step.data * inner.count &&
         outer.step.scale == inner.step.scale * scales;
}

/// Orders axes as the values lie in memory. A step of 0 goes last, since nothing along it is dense.
u64 memory_order(i64 step) { return static_cast<u64>(std::abs(step)) - 1; }

Cells cut(const BlockProblem& problem, Side length, Side rows) {
  static_assert(std::extent_v<decltype(Cells::axes)> == Dims::max_rank);
  Cells cells = {.axes = {},
                 .rank = 0,
                 .count = 1,
                 .length = length.extent,
                 .rows = static_cast<int>(rows.extent),
                 .along = strides_of(problem, length.axis),
                 .down = rows.axis >= 0 ? strides_of(problem, rows.axis) : Offsets{}};

  std::array<CellAxis, Dims::max_rank> axes;
  for (int axis = 0; axis < problem.values.rank(); ++axis) axes[axis] = cut_axis(problem, axis, length, rows);
  std::ranges::sort(axes, {}, [](const CellAxis& axis) { return memory_order(axis.step.values); });

  for (const CellAxis& axis : axes) {
    cells.count *= axis.count;
    if (axis.count <= 1) {
      cells.length -= axis.missing_length;
      cells.rows -= axis.missing_rows;
    } else if (cells.rank > 0 && continues(cells.axes[cells.rank - 1], axis)) {
      cells.axes[cells.rank - 1].count *= axis.count;
    } else {
      cells.axes[cells.rank++] = axis;
    }
  }
  cells.rank = greater(cells.rank, 1);
  for (CellAxis& axis : cells.axes) axis.reciprocal = ~u64{0} / static_cast<u64>(axis.count);
  return cells;
}

}  // namespace

Cells plan_blocks(const BlockProblem& problem) {
  const int last = problem.values.rank() - 1;
  if (block_rows(problem.format) > 1) {
    return cut(problem, {last, block_length(problem.format)}, {last - 1, block_rows(problem.format)});
  }
  const int length = block_length(problem.format);
  return cut(problem, {problem.axis, length > 0 ? length : problem.values.shape[problem.axis]}, {});
}

Runs plan_runs(const BlockProblem& problem) {
  const auto order = [&](int axis) { return memory_order(strides_of(problem, axis).values); };
  int inner = problem.axis;
  // FP4 pairs lie along the blocks, and so must its runs.
  for (int axis = 0; axis < problem.values.rank() && !is_fp4(problem.format); ++axis) {
    if (order(axis) < order(inner)) inner = axis;
  }
  if (sharing(problem, inner) == 1) {
    return {.cells = cut(problem, {inner, run_length}, {problem.axis, runs_in_flight}), .across = true};
  }
  return {.cells = cut(problem, {inner, run_length}, {}), .across = false};
}

}  // namespace samebits::ops::quantize
