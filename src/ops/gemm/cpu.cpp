// GEMM on the CPU, in the GPU's order of arithmetic and with its bits.
#include <cmath>
#include <cstring>

#include "common/activate.h"
#include "cpu/formats.h"
#include "cpu/machine.h"
#include "cpu/tensor_core.h"
#include "ops/gemm/problem.h"

namespace samebits::ops::gemm {
namespace {

using cpu::Accumulators;
using cpu::Panel;
using cpu::panel_depth;
using cpu::panel_rows;

static_assert(panel_depth == promotion_k, "FP8 sums move to FP32 after each panel");
static_assert(128 % panel_rows == 0, "a tile's columns share their block scales");

/// The part of the output that one task computes.
struct Tile {
  i64 outer;
  i64 inner;
  i64 row;
  i64 column;
  int rows;
  int columns;

  [[nodiscard]] i64 offset_in(const View4& view, i64 matrix_row) const {
    return outer * view.stride[0] + inner * view.stride[1] + matrix_row * view.stride[2];
  }
};

/// Cuts some rows of an operand into panels along K.
class PanelReader {
 public:
  PanelReader(const View4& view, i64 offset, int rows, int padded_rows)
      : view_(view), offset_(offset), rows_(rows), padded_rows_(padded_rows) {}

  /// The elements from `k` on: in place if they are dense and all there, else a copy that is padded with zeros.
  Panel read(i64 k, int depth) {
    const i64 size = size_of(view_.dtype);
    const u8* first = static_cast<const u8*>(view_.data) + (offset_ + k * view_.stride[3]) * size;
    const i64 row_bytes = rows_ > 1 ? view_.stride[2] * size : 0;
    const i64 present = lesser<i64>(depth, view_.shape[3] - k);
    if (view_.stride[3] == 1 && present == depth && rows_ == padded_rows_)
      return {first, row_bytes, view_.dtype, rows_};

    std::memset(copy_, 0, padded_rows_ * sizeof copy_[0]);
    size == 1 ? gather<1>(first, row_bytes, present) : gather<2>(first, row_bytes, present);
    return {copy_[0], sizeof copy_[0], view_.dtype, padded_rows_};
  }

 private:
  template <i64 size>
  void gather(const u8* first, i64 row_bytes, i64 count) {
    const i64 step = count > 1 ? view_.stride[3] * size : 0;
    const int rows = rows_;
    for (i64 k = 0; k < count; ++k) {
      // In a transposed operand each k is a cache line of its own, and far from the last.
      const u8* ahead = first + lesser(k + 16, count - 1) * step;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + (rows - 1) * row_bytes);
#pragma GCC unroll 8
      for (int row = 0; row < rows; ++row) std::memcpy(&copy_[row][k * size], first + row * row_bytes + k * step, size);
    }
  }

  const View4& view_;
  i64 offset_;
  int rows_;
  int padded_rows_;
  u8 copy_[panel_rows][2 * panel_depth];
};

/// All of `b`, or under a gated activation one half.
struct Weights {
  const View4& matrix;
  const Scales& scales;
  const Vector& bias;
};

/// Adds the partial sums of one block of K to the totals.
void promote(const Scales& a, const Scales& b, const Tile& tile, i64 block, const Accumulators& partials,
             Accumulators& totals) {
  const float b_scale = b.for_block(tile.outer, tile.inner, tile.column, block);
  for (int i = 0; i < tile.rows; ++i) {
    const float scale = a.for_block(tile.outer, tile.inner, tile.row + i, block) * b_scale;
    if (scale == 1) {  // the same bits, without a call for each element
      for (int j = 0; j < panel_rows; ++j) totals[i][j] += partials[i][j];
    } else {
      for (int j = 0; j < tile.columns; ++j) totals[i][j] = std::fma(partials[i][j], scale, totals[i][j]);
    }
  }
}

/// A 16-bit sum stays in the tensor core's accumulator. FP8's is too narrow for that, and starts afresh on each panel.
void accumulate(const Problem& problem, const Weights& weights, const Tile& tile, Accumulators& totals) {
  const bool fp8 = is_fp8(problem.a.dtype);
  const int block = fp8 ? cpu::core_fp8.block : cpu::core_16_bit.block;
  PanelReader a(problem.a, tile.offset_in(problem.a, tile.row), tile.rows, tile.rows);
  PanelReader b(weights.matrix, tile.offset_in(weights.matrix, tile.column), tile.columns, panel_rows);

  std::memset(totals, 0, tile.rows * sizeof totals[0]);
  for (i64 k = 0; k < problem.k(); k += panel_depth) {
    const int depth = round_up(static_cast<int>(lesser<i64>(panel_depth, problem.k() - k)), block);
    if (!fp8) {
      cpu::multiply_add(a.read(k, depth), b.read(k, depth), depth, totals);
      continue;
    }
    Accumulators partials;
    std::memset(partials, 0, tile.rows * sizeof partials[0]);
    cpu::multiply_add(a.read(k, depth), b.read(k, depth), depth, partials);
    promote(problem.a_scale, weights.scales, tile, k / promotion_k, partials, totals);
  }
}

/// alpha · a bᵀ + bias.
void linear(const Problem& problem, const Weights& weights, const Tile& tile, Accumulators& values) {
  accumulate(problem, weights, tile, values);
  for (int i = 0; i < tile.rows; ++i) {
    const float row_scale = problem.alpha * problem.a_scale.for_sum(tile.outer, tile.inner, tile.row + i);
    for (int j = 0; j < tile.columns; ++j) {
      const float scale = row_scale * weights.scales.for_sum(tile.outer, tile.inner, tile.column + j);
      float& value = values[i][j];
      value = weights.bias ? std::fma(value, scale, cpu::load(weights.bias, tile.column + j)) : value * scale;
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
    case swiglu: return activate<swiglu>(activation, x, up);
    case geglu: return activate<geglu>(activation, x, up);
    case geglu_tanh: return activate<geglu_tanh>(activation, x, up);
  }
  return x;
}

void write(const Problem& problem, const Tile& tile, const Accumulators& values, const Accumulators& ups) {
  const std::optional<View4>& residual = problem.residual;
  for (int i = 0; i < tile.rows; ++i) {
    const i64 offset = tile.offset_in(problem.out, tile.row + i) + tile.column;
    const i64 residual_offset = residual ? tile.offset_in(*residual, tile.row + i) + tile.column : 0;
    for (int j = 0; j < tile.columns; ++j) {
      float y = activated(problem.activation, values[i][j], ups[i][j]);
      if (residual) y += cpu::load(residual->data, residual->dtype, residual_offset + j);
      cpu::store(problem.out.data, problem.out.dtype, offset + j, y);
    }
  }
}

}  // namespace

void run_cpu(const Problem& problem) {
  const i64 tiles_m = ceil_div<i64>(problem.m(), panel_rows);
  const i64 tiles_n = ceil_div<i64>(problem.n(), panel_rows);
  cpu::parallel_for(problem.batch() * tiles_n * tiles_m, [&](i64 index) {
    const i64 row = index % tiles_m * panel_rows;
    const i64 column = index / tiles_m % tiles_n * panel_rows;
    const i64 batch = index / tiles_m / tiles_n;
    const Tile tile = {.outer = batch / problem.out.shape[1],
                       .inner = batch % problem.out.shape[1],
                       .row = row,
                       .column = column,
                       .rows = static_cast<int>(lesser<i64>(panel_rows, problem.m() - row)),
                       .columns = static_cast<int>(lesser<i64>(panel_rows, problem.n() - column))};
    Accumulators values;
    Accumulators ups;
    linear(problem, {problem.b, problem.b_scale, problem.bias}, tile, values);
    if (is_gated(problem.activation.kind)) linear(problem, {problem.up, problem.up_scale, problem.up_bias}, tile, ups);
    write(problem, tile, values, ups);
  });
}

}  // namespace samebits::ops::gemm
