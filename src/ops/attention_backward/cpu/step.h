// The body of `Step`. It is compiled once for each instruction set.
#pragma once

#include "cpu/lanes.h"
#include "ops/attention_backward/cpu/tile.h"

namespace samebits::ops::attention_backward {
inline namespace SAMEBITS_BUILD {

using cpu::Floats;
using cpu::lanes;
using cpu::load_lanes;
using cpu::splat;
using cpu::store_lanes;

/// sums[j] += Σ weights[i] · matrix[i][j], by one FMA for each i in order, on `width` vectors of columns.
template <int width>
void add_weighted_rows(const float* weights, Range rows, const float* matrix, i64 stride, float* sums) {
  Floats held[width];
  for (i64 j = 0; j < width; ++j) held[j] = load_lanes(sums + j * lanes);
  for (i64 i = rows.begin; i < rows.end; ++i) {
#pragma GCC unroll 8
    for (i64 j = 0; j < width; ++j) {
      held[j] = cpu::fma(splat(weights[i]), load_lanes(matrix + i * stride + j * lanes), held[j]);
    }
  }
  for (i64 j = 0; j < width; ++j) store_lanes(sums + j * lanes, held[j]);
}

/// The same on the vectors that cover `columns`.
inline void add_weighted_rows(const float* weights, Range rows, const float* matrix, i64 stride, Range columns,
                              float* sums) {
  int j = columns.begin / lanes * lanes;
  for (; j + 7 * lanes < columns.end; j += 8 * lanes) add_weighted_rows<8>(weights, rows, matrix + j, stride, sums + j);
  for (; j + 3 * lanes < columns.end; j += 4 * lanes) add_weighted_rows<4>(weights, rows, matrix + j, stride, sums + j);
  for (; j < columns.end; j += lanes) add_weighted_rows<1>(weights, rows, matrix + j, stride, sums + j);
}

inline void step(const StepRules& rules, const Tile& tile, Range visible, ResidentRow& row) {
  constexpr i64 row_stride = sizeof tile.x.rows[0] / sizeof(float);
  constexpr i64 column_stride = sizeof tile.x.columns[0] / sizeof(float);

  float weights[tile_rows] = {};      // the scores, and then P
  float grad_scores[tile_rows] = {};  // dP, and then dS
  add_weighted_rows(row.x, {0, rules.x_dim}, tile.x.columns[0], column_stride, visible, weights);
  add_weighted_rows(row.y, {0, rules.y_dim}, tile.y.columns[0], column_stride, visible, grad_scores);

  const bool capped = rules.softcap > 0;
  for (int j = visible.begin; capped && j < visible.end; ++j) {
    weights[j] = __builtin_tanhf(weights[j] * (rules.scale / rules.softcap));
  }
  const cpu::Floats scale_log2 = cpu::splat((capped ? rules.softcap : rules.scale) * log2_e);
  for (int j = 0; j < tile_rows; j += cpu::lanes) {
    const cpu::Floats scores = load_lanes(weights + j);
    const cpu::Floats weight = cpu::exp2(cpu::fma(scores, scale_log2, -load_lanes(tile.lse + j)));
    const cpu::Floats slope = capped ? weight * cpu::fma(-scores, scores, cpu::splat(1)) : weight;
    cpu::store_lanes(weights + j, weight);
    cpu::store_lanes(grad_scores + j, slope * (load_lanes(grad_scores + j) - load_lanes(tile.delta + j)));
  }

  add_weighted_rows(grad_scores, visible, tile.x.rows[0], row_stride, {0, rules.x_dim}, row.grad_x);
  if (rules.wants_grad_y) add_weighted_rows(weights, visible, tile.y.rows[0], row_stride, {0, rules.y_dim}, row.grad_y);
}

}  // namespace SAMEBITS_BUILD
}  // namespace samebits::ops::attention_backward
