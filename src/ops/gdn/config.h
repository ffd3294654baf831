#pragma once

#include "common/base.h"
#include "device/core/layout.h"
#include "device/core/order.h"
#include "ops/gdn/spec.h"

namespace samebits::ops::gdn {

/// A kernel's units of work, numbered along three axes. The last is the fastest.
struct Items {
  u32 count = 0;
  core::Divisor heads;
  core::Divisor parts;

  struct Place {
    int outer;
    int head;
    int part;
  };

  static constexpr Items of(i64 outer, int heads, int parts) {
    return {static_cast<u32>(outer * heads * parts), core::Divisor(heads), core::Divisor(parts)};
  }

  [[nodiscard]] constexpr Place at(u32 item) const {
    const int whole = parts.quotient(static_cast<int>(item));
    return {heads.quotient(whole), heads.remainder(whole), parts.remainder(static_cast<int>(item))};
  }
};

/// A block keeps some rows of one head's state in the registers of one warpgroup, 8 lanes to a row.
struct DecodeConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  bool snapshots = false;
  /// Half the rows, and a second warpgroup that prepares tokens ahead of the first: for too few blocks to hide latency.
  bool spread = false;
  int key_dim = 128;

  static constexpr int teams = core::warpgroup_threads / strands;              // each shares some rows
  static constexpr int pass_tokens = core::warpgroup_threads / (2 * strands);  // prepared at once

  [[nodiscard]] constexpr int team_rows() const { return (key_dim > 128 ? 2 : 4) / (spread ? 2 : 1); }
  [[nodiscard]] constexpr int rows() const { return teams * team_rows(); }
  [[nodiscard]] constexpr int threads() const { return (spread ? 2 : 1) * core::warpgroup_threads; }
  /// As many as leave enough registers.
  [[nodiscard]] constexpr int blocks_per_sm() const {
    return spread ? (key_dim > 128 ? 1 : 2) : (key_dim > 128 || snapshots ? 3 : 4);
  }
  [[nodiscard]] constexpr int passes() const { return spread ? 2 : 1; }
  [[nodiscard]] constexpr int batch_tokens() const { return passes() * pass_tokens; }

  /// Between two strands' sums. The gap keeps their stores in different banks.
  [[nodiscard]] constexpr int sums_pitch() const { return rows() + greater(4, 2 * team_rows()); }
  [[nodiscard]] constexpr int token_bytes() const { return 4 * (2 * key_dim + rows() + strands * sums_pitch() + 4); }
  [[nodiscard]] constexpr int shared_bytes(int tokens) const {
    return (spread ? 2 * batch_tokens() : lesser(round_up(tokens, 2), batch_tokens())) * token_bytes();
  }
};

/// A packed call of mixed lengths takes two launches.
enum class Spans : u8 { all, short_ones, long_ones };

struct DecodeParams {
  Operands operands;
  Items items;  // spans, value heads, and slices of their rows
  core::Divisor ratio;
  u32 resident = 0;     // blocks that run at once
  u32 lead = 0;         // how many items ahead a block prefetches
  int long_tokens = 0;  // or more make a span a long one
  Spans spans = Spans::all;
  bool aligned = false;  // every row of q and k starts on a multiple of 16 bytes
};

/// Prefill's unit of tokens, counted from a sequence's first. It is part of the specification.
inline constexpr int chunk_tokens = 64;
inline constexpr int chunk_steps = chunk_tokens / 16;

/// What the first kernel of a prefill leaves the second, for one chunk and value head: two lower triangles, and
/// factors. G is the running sum of the log decay, and each factor includes the inverse norm of its token's k or q.
///
/// The triangles lie as the tensor core reads them without a swizzle: in steps of 16 columns, and within a step each 8
/// rows have two quarters of 8 × 8 of one triangle, and then of the other. In the workspace a step starts at the
/// diagonal. In shared memory it is whole, and what lies above the diagonal stays 0.
struct Record {
  static constexpr int quarter_bytes = 128;
  static constexpr int row_pitch = 4 * quarter_bytes;
  static constexpr int solver = 0;                  // (I + L)⁻¹ · diag(beta)
  static constexpr int scores = 2 * quarter_bytes;  // exp(Gi − Gj) · qi·kj for j ≤ i

  static constexpr int factor_bytes = 4 * chunk_tokens;
  static constexpr int key_factors = 0;                   // exp(Gi)
  static constexpr int query_factors = factor_bytes;      // exp(Gi)
  static constexpr int carry_factors = 2 * factor_bytes;  // exp(G64 − Gi)
  static constexpr int decay = 3 * factor_bytes;          // exp(G64), repeated to the end of a line

  // Of a block of 16 × 16.
  static constexpr int whole_offset(int row, int column) { return (column * chunk_steps + row) * 2 * row_pitch; }
  static constexpr int packed_offset(int row, int column) {
    return whole_offset(row - column * (column + 1) / 2, column);
  }

  static constexpr int whole_factors = chunk_steps * chunk_steps * 2 * row_pitch;
  static constexpr int packed_factors = chunk_steps * (chunk_steps + 1) * row_pitch;
  static constexpr int bytes = packed_factors + decay + quarter_bytes;
  static constexpr int room = round_up(whole_factors + decay + quarter_bytes, 1024);
};

/// A block works out the records of one chunk, for the value heads of one key head.
struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  static constexpr int heads = 4;  // at most, with a warp each
  static constexpr int warp_bytes = 4 * Record::factor_bytes;

  [[nodiscard]] constexpr core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }

  // After the tiles of q and k:
  [[nodiscard]] constexpr int factors_offset() const { return 2 * key_tile().bytes(); }
  [[nodiscard]] constexpr int barrier_offset() const { return factors_offset() + heads * warp_bytes; }
  [[nodiscard]] constexpr int shared_bytes() const { return barrier_offset() + 8; }
};

/// A block carries 64 rows of one head's state through a sequence's chunks.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  static constexpr int rows = core::warpgroup_rows;
  static constexpr int threads = 3 * core::warpgroup_threads;

  [[nodiscard]] constexpr core::TileShape key_tile() const { return {input, chunk_tokens, key_dim}; }
  [[nodiscard]] constexpr core::TileShape value_tile() const { return {input, chunk_tokens, rows}; }

  // A stage holds q, k, v and the record. After the stages come the rounded state, the corrections and the output.
  [[nodiscard]] constexpr int record_offset() const { return 2 * key_tile().bytes() + value_tile().bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const { return record_offset() + Record::room; }
  [[nodiscard]] constexpr int stages() const { return key_dim > 128 ? 2 : 3; }
  [[nodiscard]] constexpr int state_offset() const { return stages() * stage_bytes(); }
  [[nodiscard]] constexpr int corrections_offset() const { return state_offset() + key_tile().bytes(); }
  [[nodiscard]] constexpr int out_offset() const { return corrections_offset() + value_tile().bytes(); }
  [[nodiscard]] constexpr int barrier_offset() const { return out_offset() + value_tile().bytes(); }
  [[nodiscard]] constexpr int shared_bytes() const { return barrier_offset() + core::ring_barrier_bytes(stages()); }
};

struct PrefillParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  Operands operands;
  u8* records = nullptr;  // [tiles of `chunk_tokens`, HV]
  Items items;  // tiles, key heads, and groups of their value heads; or spans, value heads, and slices of their rows
  bool aligned = false;  // every row of the output starts on a multiple of 16 bytes

  [[nodiscard]] constexpr u8* record(i64 tile, int head) const {
    return records + (tile * operands.heads() + head) * Record::bytes;
  }
};

}  // namespace samebits::ops::gdn
