// The body of `Step`. It is compiled once for each instruction set.
#pragma once

#include "cpu/lanes.h"
#include "ops/attention/cpu/tile.h"

namespace samebits::ops::attention {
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

/// Applies the sign or the cap.
inline void shape_scores(const StepRules& rules, Range visible, float (&scores)[key_tile]) {
  for (float& score : scores) score *= rules.factor;
  if (!rules.capped) return;
  for (int j = visible.begin; j < visible.end; ++j) scores[j] = __builtin_tanhf(scores[j]);
}

/// Applies the mask, and returns the largest score that is not NaN.
inline float mask_scores(Range visible, float (&scores)[key_tile]) {
  cpu::Ints keys = {};
  for (int lane = 0; lane < lanes; ++lane) keys[lane] = lane;
  const Floats hidden = splat(-__builtin_inff());
  Floats maxima = hidden;
  for (int j = 0; j < key_tile; j += lanes, keys += lanes) {
    const cpu::Ints seen = (keys >= visible.begin) & (keys < visible.end);
    const Floats masked = seen ? load_lanes(scores + j) : hidden;
    store_lanes(scores + j, masked);
    maxima = cpu::max(masked, maxima);
  }
  float maximum = maxima[0];
  for (int lane = 1; lane < lanes; ++lane) maximum = cpu::max(maxima[lane], maximum);
  return maximum;
}

/// The reference point for a tile's weights. The rule is softmax.cuh's.
inline float raised_reference(const StepRules& rules, float reference, float top_score) {
  if (rules.fp8) return cpu::max(__builtin_fmaf(top_score, rules.scale, -fp8_probability_log2), reference);
  return __builtin_fmaf(top_score, rules.scale, -reference) > lazy_headroom_log2 ? top_score * rules.scale : reference;
}

/// To nearest even: adding a number whose last place is the type's own makes FP32 do the rounding.
inline Floats round_weights(const StepRules& rules, Floats weights) {
  const auto binades = cpu::as<Floats>(cpu::as<cpu::Ints>(weights) & 0x7F800000);
  const Floats shift = cpu::max(binades, splat(rules.least_normal)) * rules.rounder;
  return weights > rules.largest ? rules.overflow : (weights + shift) - shift;
}

/// By halving, which is the same order at any vector width.
inline float sum_of(const float (&terms)[key_tile]) {
  float sums[key_tile / 2];
  for (int j = 0; j < key_tile / 2; ++j) sums[j] = terms[j] + terms[j + key_tile / 2];
#pragma GCC unroll 6
  for (int half = key_tile / 4; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) sums[j] += sums[j + half];
  }
  return sums[0];
}

inline void step(const StepRules& rules, const float* query, const KeyTile& tile, Range visible, Partial& partial) {
  float scores[key_tile] = {};
  add_weighted_rows(query, {0, rules.head_dim}, tile.k[0], sizeof tile.k[0] / sizeof(float), visible, scores);
  shape_scores(rules, visible, scores);

  const float reference = raised_reference(rules, partial.reference, mask_scores(visible, scores));
  const float decay = cpu::exp2(partial.reference - reference);

  float weights[key_tile];
  float rounded[key_tile];
  for (int j = 0; j < key_tile; j += lanes) {
    const Floats exact = cpu::exp2(cpu::fma(load_lanes(scores + j), splat(rules.scale), splat(-reference)));
    store_lanes(weights + j, exact);
    store_lanes(rounded + j, round_weights(rules, exact));
  }

  partial.reference = reference;
  partial.mass = __builtin_fmaf(partial.mass, decay, sum_of(weights));
  partial.divisor = rules.fp8 ? __builtin_fmaf(partial.divisor, decay, sum_of(rounded)) : partial.mass;
  for (int d = 0; d < rules.value_dim; ++d) partial.out[d] *= decay;
  add_weighted_rows(rounded, visible, tile.v[0], sizeof tile.v[0] / sizeof(float), {0, rules.value_dim}, partial.out);
}

}  // namespace SAMEBITS_BUILD
}  // namespace samebits::ops::attention
