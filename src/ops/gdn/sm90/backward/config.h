// What the host and the kernels of `gdn_backward` share. ../../README.md has the algebra, and names its matrices.
#pragma once

#include "ops/gdn/common/backward.h"
#include "ops/gdn/sm90/config.h"

namespace samebits::ops::gdn::sm90::backward {

/// What `gdn_backward_solve` leaves for the other kernels, for one chunk and value head. Its factors lie as `Factors`.
struct Record {
  static constexpr int factor_bytes = sm90::Record::factor_bytes;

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

/// A *slice* is 64 rows of a head's state, and so 64 columns of its v.
inline constexpr int slice_rows = core::warpgroup_rows;

/// For each chunk and slice, each sweep leaves a *slab*: the tile of its state on entry, and then one of its values.
constexpr int slab_bytes(int key_dim) { return 2 * slice_rows * (key_dim + chunk_tokens); }

struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm90::backward::gdn_backward_solve, "ops/gdn/sm90/backward/solve.cuh", input, key_steps);

  /// A block is one of the forward kernel's teams.
  SB_CONSTEVAL sm90::SolveConfig team() const { return {input, key_steps}; }
};

/// A block carries a slice of the state forward through a sequence, or a slice of its gradient back.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  SB_KERNEL(gdn::sm90::backward::gdn_backward_sweep, "ops/gdn/sm90/backward/sweep.cuh", input, state, key_dim);

  static constexpr int threads = 2 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, key_dim}; }
  SB_CONSTEVAL core::TileShape value_tile() const { return {input, chunk_tokens, slice_rows}; }

  // A stage holds k, then v or the output's gradient, then q and the record.
  SB_CONSTEVAL int record_offset() const { return 2 * key_tile().bytes() + value_tile().bytes(); }
  SB_CONSTEVAL int stage_bytes() const { return record_offset() + Record::bytes; }
  SB_CONSTEVAL int stages() const { return key_dim > 128 ? 2 : 3; }
  SB_CONSTEVAL int slabs() const { return key_dim > 128 ? 1 : 2; }

  /// Offsets in shared memory. The stages come first.
  struct Layout {
    int slabs;
    int stage_barriers;
    int slab_barriers;
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    Allocator shared(stages() * stage_bytes());
    return {shared.take(slabs() * slab_bytes(key_dim)), shared.take(core::ring_barrier_bytes(stages())),
            shared.take(core::ring_barrier_bytes(slabs())), shared.end()};
  }
};

/// The parts of the gates' gradients that the warps of `gdn_backward_chunks` hand to one of them. All but the last have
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

/// A block works out the gradients of one chunk, for a key head and the value heads that read it.
struct ChunksConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm90::backward::gdn_backward_chunks, "ops/gdn/sm90/backward/chunks.cuh", input, key_steps);

  static constexpr int threads = 3 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }
  SB_CONSTEVAL core::TileShape value_tile() const { return {input, chunk_tokens, slice_rows}; }

  // A stage holds a slice's two slabs, its part of the output's gradient, and the record's gates.
  SB_CONSTEVAL int slab() const { return slab_bytes(16 * key_steps); }
  SB_CONSTEVAL int stage_bytes() const { return 2 * slab() + value_tile().bytes() + Record::gate_bytes; }
  SB_CONSTEVAL int stages() const { return key_steps > 8 ? 1 : 3; }

  /// Offsets in shared memory. The stages come first.
  struct Layout {
    int vectors;     // q and k
    int transposed;  // a matrix of 64 × 64 from each warpgroup
    int terms;
    int stage_barriers;
    int vector_barriers;
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    Allocator shared(stages() * stage_bytes());
    return {shared.take(2 * key_tile().bytes()),
            shared.take(2 * Record::matrix_bytes),
            shared.take(GateTerms::bytes),
            shared.take(core::ring_barrier_bytes(stages())),
            shared.take(core::ring_barrier_bytes(1)),
            shared.end()};
  }
};

/// Every gradient is proportional to the scale. So `operands` has 1 in its place, which keeps FP16 from underflowing,
/// and `scale` multiplies the results.
struct Params : Backward {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap grad;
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

}  // namespace samebits::ops::gdn::sm90::backward
