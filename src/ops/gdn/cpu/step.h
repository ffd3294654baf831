// One token on the CPU. The state is held transposed, so a lane has a row to itself and sums in the GPU's order.
#pragma once

#include "cpu/lanes.h"
#include "ops/gdn/spec.h"

namespace samebits::ops::gdn {

/// K comes in the order of its strands: all of the first one's terms, then the second's.
struct Step {
  int key_dim;
  int value_dim;
  const float* k;  // normalized
  const float* q;  // normalized and scaled
  const float* beta_v;
  float decay;
  float minus_beta_decay;
  bool round_to_bf16;
};

/// Rows go in groups of this many, and a group is `[K, group_rows]`.
inline constexpr int group_rows = 8;

void step_portable(const Step& token, float* state, float* out);
void step_avx2(const Step& token, float* state, float* out);

inline namespace SAMEBITS_BUILD {

/// Σ term(c) · factors[c]
template <class Term>
cpu::Floats sum_over_keys(int key_dim, const float* factors, Term term) {
  const int terms = key_dim / strands;
  return join_strands([&](int strand) {
    cpu::Floats even = {};
    cpu::Floats odd = {};
    for (int c = strand * terms; c < (strand + 1) * terms; c += 2) {
      even = cpu::fma(term(c), cpu::splat(factors[c]), even);
      odd = cpu::fma(term(c + 1), cpu::splat(factors[c + 1]), odd);
    }
    return even + odd;
  });
}

/// To nearest even. A NaN stays one.
inline cpu::Floats rounded_to_bf16(cpu::Floats x) {
  const auto bits = cpu::as<cpu::Words>(x);
  const cpu::Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  return cpu::as<cpu::Ints>(bits & 0x7FFFFFFF) > 0x7F800000 ? x : cpu::as<cpu::Floats>(rounded);
}

inline void step(const Step token, float* state, float* out) {
  for (i64 row = 0; row < token.value_dim; row += cpu::lanes) {
    float* rows = state + (row - row % group_rows) * token.key_dim + row % group_rows;
    const auto old = [&](i64 c) { return cpu::load_lanes(rows + c * group_rows); };
    const cpu::Floats u = cpu::fma(cpu::splat(token.minus_beta_decay), sum_over_keys(token.key_dim, token.k, old),
                                   cpu::load_lanes(token.beta_v + row));
    const auto updated = [&](i64 c) {
      const cpu::Floats entry = cpu::fma(u, cpu::splat(token.k[c]), old(c) * token.decay);
      cpu::store_lanes(rows + c * group_rows, token.round_to_bf16 ? rounded_to_bf16(entry) : entry);
      return entry;
    };
    cpu::store_lanes(out + row, sum_over_keys(token.key_dim, token.q, updated));
  }
}

}  // namespace SAMEBITS_BUILD
}  // namespace samebits::ops::gdn
