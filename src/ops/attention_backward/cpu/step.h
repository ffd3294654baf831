// The body of `Step`. It is compiled once for each instruction set.
#pragma once

#include "ops/attention/cpu/step.h"
#include "ops/attention_backward/cpu/tile.h"

namespace samebits::ops::attention_backward {
inline namespace SAMEBITS_BUILD {

inline void step(const StepRules& rules, const Tile& tile, Range visible, ResidentRow& row) {
  using attention::add_weighted_rows;
  using cpu::load_lanes;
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
