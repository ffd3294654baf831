// What the GPU back ends of `gdn_backward` share. ../../README.md has the algebra, and names its matrices.
#pragma once

#include "ops/gdn/common/backward.h"
#include "ops/gdn/common/config.h"

namespace samebits::ops::gdn::backward {

/// What the solver leaves for the other kernels, for one chunk and value head. Its factors lie as `Factors`.
struct Record {
  static constexpr int factor_bytes = gdn::Record::factor_bytes;

  static constexpr int decays = 0;  // G / ln 2
  static constexpr int betas = factor_bytes;
  static constexpr int key_norms = 2 * factor_bytes;  // 0 for a zero vector
  static constexpr int query_norms = 3 * factor_bytes;
  static constexpr int gate_bytes = 4 * factor_bytes;

  // As in the forward pass.
  static constexpr int key_factors = gate_bytes;
  static constexpr int query_factors = gate_bytes + factor_bytes;
  static constexpr int carry_factors = gate_bytes + 2 * factor_bytes;
  static constexpr int decay = gate_bytes + 3 * factor_bytes;

  // Two matrices of 64 × 64, row by row in quarters of 8 × 8. The tensor core reads that in either orientation.
  static constexpr int quarter_bytes = 128;
  static constexpr int row_pitch = chunk_tokens / 8 * quarter_bytes;
  static constexpr int matrix_bytes = chunk_tokens / 8 * row_pitch;
  static constexpr int solver = 2 * gate_bytes;         // Y
  static constexpr int scores = solver + matrix_bytes;  // P (I + diag(beta) Y)
  static constexpr int bytes = scores + matrix_bytes;
};

/// For each chunk and slice, each sweep leaves a *slab*: the tile of its state on entry, and then one of its values.
constexpr int slab_bytes(int key_dim) { return 2 * slice_rows * (key_dim + chunk_tokens); }

/// What the third kernel loads for a slice: its two slabs, its part of the output's gradient, and the record's gates.
constexpr int slice_bytes(int key_dim) {
  return 2 * (slab_bytes(key_dim) + chunk_tokens * slice_rows) + Record::gate_bytes;
}

/// The parts of the gates' gradients that the warps of the third kernel hand to one of them. All but the last have
/// a float for each token.
struct GateTerms {
  static constexpr int vector_bytes = 4 * chunk_tokens;
  static constexpr int warps = 2 * core::warpgroup_warps;

  static constexpr int reads = 0;                   // of each warpgroup
  static constexpr int columns = 2 * vector_bytes;  // of each warp
  static constexpr int writes = columns + warps * vector_bytes;
  static constexpr int beta = writes + vector_bytes;
  static constexpr int carried = beta + vector_bytes;  // one float from each warp of the first warpgroup
  static constexpr int bytes = carried + 4 * core::warpgroup_warps;
};

/// Every gradient is proportional to the scale. So `operands` has 1 in its place, which keeps FP16 from underflowing,
/// and `scale` multiplies the results.
template <class Source>
struct ParamsOf : Backward {
  Source q;
  Source k;
  Source v;
  Source grad;
  float scale = 1;
  u8* records = nullptr;  // [tiles of `chunk_tokens`, HV]
  u8* slabs = nullptr;    // [tiles, HV, slices, the forward sweep and the reverse one]
  Items items = {};

  [[nodiscard]] constexpr int slices() const { return operands.value_dim() / slice_rows; }

  [[nodiscard]] constexpr u8* record(i64 tile, int head) const {
    return records + (tile * operands.heads() + head) * Record::bytes;
  }

  [[nodiscard]] constexpr u8* slab(i64 tile, int head, int slice, bool reverse) const {
    const i64 pair = (tile * operands.heads() + head) * slices() + slice;
    return slabs + (2 * pair + (reverse ? 1 : 0)) * slab_bytes(operands.key_dim());
  }
};

/// dv is X · scale · beta, and that factor is `significand` · `power`, a signed power of 2 or else 0. A slab holds X
/// times the significand, so dv is rounded only once, and X survives a beta of 0.
struct ValueFactor {
  u32 bits;

  [[nodiscard]] constexpr float significand() const { return float_of((bits & 0x007FFFFF) | 0x3F800000); }
  [[nodiscard]] constexpr float power() const { return float_of(bits & 0xFF800000); }
};

}  // namespace samebits::ops::gdn::backward
