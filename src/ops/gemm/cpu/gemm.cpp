// GEMM on the CPU, in the GPU's order of arithmetic and with its bits.
#include <cmath>
#include <cstring>
#include <vector>

#include "common/activate.h"
#include "common/checks.h"
#include "cpu/formats.h"
#include "cpu/tensor_core.h"
#include "cpu/threads.h"
#include "ops/gemm/cpu/panels.h"
#include "ops/gemm/problem.h"

namespace samebits::ops::gemm {
namespace {

using cpu::Accumulators;
using cpu::panel_depth;
using cpu::panel_rows;

static_assert(panel_depth == promotion_k, "FP8 sums move to FP32 after each panel");

/// The part of the output that one task computes.
struct Task {
  i64 outer = 0;
  i64 inner = 0;  // or the group, along which only the weights, their scales and the bias have a stride
  i64 row = 0;
  i64 column = 0;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] i64 offset_in(const View4& view, i64 matrix_row) const {
    return outer * view.stride[0] + inner * view.stride[1] + matrix_row * view.stride[2];
  }
};

/// The FP32 scale of one block of K in one of the task's rows of an operand, or 1 if it has none.
float block_scale(const BlockScales& blocks, const Task& task, i64 row, i64 block) {
  if (!scales_partial_sums(blocks.format)) return 1;
  return static_cast<const float*>(blocks.data)[blocks.offset(task.outer, task.inner, row) + block * blocks.stride[3]];
}

/// Adds the partial sums of one block of K to the totals.
void promote(const BlockScales& a, const BlockScales& b, const Task& task, i64 block, const Accumulators& partials,
             Accumulators& totals) {
  if (!scales_partial_sums(a.format) && !scales_partial_sums(b.format)) {  // the same bits, without a call for each
    for (int i = 0; i < task.rows; ++i) {
      for (int j = 0; j < panel_rows; ++j) totals[i][j] += partials[i][j];
    }
    return;
  }
  float of_b[panel_rows];
  for (int j = 0; j < task.columns; ++j) of_b[j] = block_scale(b, task, task.column + j, block);
  for (int i = 0; i < task.rows; ++i) {
    const float of_a = block_scale(a, task, task.row + i, block);
    for (int j = 0; j < task.columns; ++j) totals[i][j] = std::fma(partials[i][j], of_a * of_b[j], totals[i][j]);
  }
}

/// A 16-bit sum stays in the tensor core's accumulator, unless FP32 scales must multiply its parts. FP8's accumulator
/// is too narrow for that, so its sums are promoted to FP32 after each panel.
void accumulate(const Problem& problem, const Matrices& weights, const Task& task, Accumulators& totals) {
  const DType a_type = problem.dequantizes() ? dequantized_type(problem.a.elements.dtype) : problem.a.elements.dtype;
  const DType b_type = problem.dequantizes() ? a_type : weights.elements.dtype;
  const int block = is_fp8(a_type) ? cpu::core_fp8.block : cpu::core_16_bit.block;
  const bool promotes = is_fp8(a_type) || scales_partial_sums(weights.blocks.format);
  PanelReader a(problem.a, a_type, {task.outer, task.inner, task.row, task.rows, task.rows});
  PanelReader b(weights, b_type, {task.outer, task.inner, task.column, task.columns, panel_rows});

  std::memset(totals, 0, task.rows * sizeof totals[0]);
  for (i64 k = 0; k < problem.k(); k += panel_depth) {
    cpu::allow_interrupt();
    const int depth = round_up(static_cast<int>(lesser<i64>(panel_depth, problem.k() - k)), block);
    if (!promotes) {
      cpu::multiply_add(a.read(k, depth), b.read(k, depth), depth, totals);
      continue;
    }
    Accumulators partials;
    std::memset(partials, 0, task.rows * sizeof partials[0]);
    cpu::multiply_add(a.read(k, depth), b.read(k, depth), depth, partials);
    promote(problem.a.blocks, weights.blocks, task, k / promotion_k, partials, totals);
  }
}

/// alpha · a bᵀ + bias, for all of `b`, or under a gated activation for one half.
void linear(const Problem& problem, const Matrices& weights, const Bias& bias, const Task& task, Accumulators& values) {
  accumulate(problem, weights, task, values);
  const Vector& terms = bias.columns;
  for (int i = 0; i < task.rows; ++i) {
    const float row_scale = problem.alpha * problem.a.scales.of_row(task.outer, task.inner, task.row + i);
    for (int j = 0; j < task.columns; ++j) {
      const float scale = row_scale * weights.scales.of_row(task.outer, task.inner, task.column + j);
      const i64 at = task.inner * bias.group_stride + (task.column + j) * terms.stride;
      float& value = values[i][j];
      value = terms ? std::fma(value, scale, cpu::load(terms.data, terms.dtype, at)) : value * scale;
    }
  }
}

/// Only a gated kind reads `up`.
float activated(const Activation& activation, float x, const float& up) {
  using enum ActivationKind;
  switch (activation.kind) {
    case none: break;
    case relu: return activate<relu>(activation, x);
    case gelu: return activate<gelu>(activation, x);
    case gelu_tanh: return activate<gelu_tanh>(activation, x);
    case silu: return activate<silu>(activation, x);
    case sigmoid: return activate<sigmoid>(activation, x);
    case softcap: return activate<softcap>(activation, x);
    case swiglu: return activate<swiglu>(activation, x, up);
    case geglu: return activate<geglu>(activation, x, up);
    case geglu_tanh: return activate<geglu_tanh>(activation, x, up);
  }
  return x;
}

void write(const Problem& problem, const Task& task, const Accumulators& values, const Accumulators& ups) {
  const std::optional<View4>& residual = problem.residual;
  for (int i = 0; i < task.rows; ++i) {
    const i64 offset = task.offset_in(problem.out, task.row + i) + task.column;
    const i64 residual_offset = residual ? task.offset_in(*residual, task.row + i) + task.column : 0;
    for (int j = 0; j < task.columns; ++j) {
      float y = activated(problem.activation, values[i][j], ups[i][j]);
      if (residual) y += cpu::load(residual->data, residual->dtype, residual_offset + j);
      cpu::store(problem.out.data, problem.out.dtype, offset + j, y);
    }
  }
}

void keep(const View4& view, const Task& task, const Accumulators& values) {
  for (int i = 0; i < task.rows; ++i) {
    const i64 offset = task.offset_in(view, task.row + i) + task.column;
    for (int j = 0; j < task.columns; ++j) cpu::store(view.data, view.dtype, offset + j, values[i][j]);
  }
}

/// Computes the task that starts at `column` in a band of rows.
void compute(const Problem& problem, Task task, i64 column) {
  task.column = column;
  task.columns = static_cast<int>(lesser<i64>(panel_rows, problem.n() - column));
  Accumulators values;
  Accumulators ups;
  linear(problem, problem.b, problem.bias, task, values);
  if (is_gated(problem.activation.kind)) linear(problem, problem.up, problem.up_bias, task, ups);
  write(problem, task, values, ups);
  for (int half = 0; problem.preactivation && half < problem.halves(); ++half) {
    keep(half_of(*problem.preactivation, half), task, half == 0 ? values : ups);
  }
}

Task band(i64 outer, i64 inner, i64 row, i64 end) {
  return {.outer = outer, .inner = inner, .row = row, .rows = static_cast<int>(lesser<i64>(panel_rows, end - row))};
}

void run_dense(const Problem& problem) {
  const i64 tiles_m = ceil_div<i64>(problem.m(), panel_rows);
  const i64 tiles_n = ceil_div<i64>(problem.n(), panel_rows);
  const i64 inner = problem.out.shape[1];
  cpu::parallel_for(problem.batch() * tiles_n * tiles_m, [&](i64 index) {
    const i64 batch = index / tiles_m / tiles_n;
    compute(problem, band(batch / inner, batch % inner, index % tiles_m * panel_rows, problem.m()),
            index / tiles_m % tiles_n * panel_rows);
  });
}

void zero_rows(const View4& out, i64 begin, i64 end) {
  const i64 size = size_of(out.dtype);
  for (i64 row = begin; row < end; ++row) {
    std::memset(static_cast<u8*>(out.data) + row * out.stride[2] * size, 0, out.shape[3] * size);
  }
}

void run_grouped(const Problem& problem) {
  const Groups& groups = problem.groups;
  const auto offset = [&](int group) { return groups.offset(group, problem.m()); };
  check::rising_on_host("offsets", groups.offsets, groups.count + 1, problem.m());
  std::vector<Task> bands;
  for (int group = 0; group < groups.count; ++group) {
    const i64 end = offset(group + 1);
    for (i64 row = offset(group); row < end; row += panel_rows) bands.push_back(band(0, group, row, end));
  }
  const i64 tiles_n = ceil_div<i64>(problem.n(), panel_rows);
  cpu::parallel_for(std::ssize(bands) * tiles_n,
                    [&](i64 index) { compute(problem, bands[index / tiles_n], index % tiles_n * panel_rows); });
  if (!groups.zero_rest) return;
  const auto zero_rest = [&](const View4& view) {
    zero_rows(view, 0, offset(0));
    zero_rows(view, offset(groups.count), problem.m());
  };
  zero_rest(problem.out);
  for (int half = 0; problem.preactivation && half < problem.halves(); ++half) {
    zero_rest(half_of(*problem.preactivation, half));
  }
}

/// `count` indices of the view from `first` on, along one axis.
View4 narrowed(View4 view, int axis, i64 first, i64 count) {
  view.data = static_cast<u8*>(view.data) + (count > 0 ? first * view.stride[axis] * size_of(view.dtype) : 0);
  view.shape[axis] = count;
  return view;
}

/// Each group is a dense product over its own part of K.
void run_groups_of_k(const Problem& problem) {
  const Groups& groups = problem.groups;
  check::rising_on_host("offsets", groups.offsets, groups.count + 1, problem.k());
  for (int group = 0; group < groups.count; ++group) {
    const i64 begin = groups.offset(group, problem.k());
    const i64 length = groups.offset(group + 1, problem.k()) - begin;
    Problem own = problem;
    own.a.elements = narrowed(problem.a.elements, 3, begin, length);
    own.b.elements = narrowed(problem.b.elements, 3, begin, length);
    own.out = narrowed(problem.out, 1, group, 1);
    if (problem.residual) own.residual = narrowed(*problem.residual, 1, group, 1);
    run_dense(own);
  }
}

}  // namespace

void run_cpu(const Problem& problem) {
  if (problem.groups.cut_k) return run_groups_of_k(problem);
  problem.grouped() ? run_grouped(problem) : run_dense(problem);
}

}  // namespace samebits::ops::gemm
