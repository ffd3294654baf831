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

/// How `gdn_decode` shares out a head's state. The bits are the same. A K of 256 halves the rows.
enum class Split : u8 {
  steps,   // 64 rows to a block: for a few tokens
  narrow,  // 32 rows, and a second warpgroup that serves tokens to the first: for one prompt to fill the GPU
  wide,    // 128 rows, which share the cost of each token: for many prompts
};

/// A block keeps some rows of one head's state in the registers of one warpgroup, 8 lanes to a row.
struct DecodeConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  bool snapshots = false;
  Split split = Split::steps;
  int key_dim = 128;

  static constexpr int teams = core::warpgroup_threads / strands;              // each shares some rows
  static constexpr int pass_tokens = core::warpgroup_threads / (2 * strands);  // prepared at once

  SB_CONSTEVAL int by_split(int steps, int narrow, int wide) const {
    return split == Split::steps ? steps : split == Split::narrow ? narrow : wide;
  }

  SB_CONSTEVAL int terms() const { return key_dim / strands; }
  SB_CONSTEVAL int piece() const { return piece_bytes / size_of(state); }
  SB_CONSTEVAL int pieces() const { return terms() / piece(); }

  SB_CONSTEVAL int team_rows() const { return by_split(4, 2, 8) / (key_dim > 128 ? 2 : 1); }
  SB_CONSTEVAL int rows() const { return teams * team_rows(); }

  /// Each strand holds its team's rows in an order of its own. A sum over the strands then takes fewer shuffles, but
  /// the state's loads no longer take whole lines.
  SB_CONSTEVAL bool scattered() const { return split == Split::wide; }

  SB_CONSTEVAL bool served() const { return split == Split::narrow; }
  SB_CONSTEVAL int threads() const { return (served() ? 2 : 1) * core::warpgroup_threads; }
  /// As many as leave enough registers.
  SB_CONSTEVAL int blocks_per_sm() const { return by_split(key_dim > 128 || snapshots ? 3 : 4, 1, 2); }
  SB_CONSTEVAL int passes() const { return by_split(1, 4, 2); }
  SB_CONSTEVAL int batch_tokens() const { return passes() * pass_tokens; }
  /// Of each of the two batches that are served in turn. The last is only read, ahead of a token that never comes.
  SB_CONSTEVAL int served_places() const { return batch_tokens() + 1; }

  /// Between two strands' sums. The gap keeps their stores in different banks.
  SB_CONSTEVAL int sums_pitch() const { return rows() + greater(4, 2 * team_rows()); }
  SB_CONSTEVAL int token_bytes() const { return 4 * (2 * key_dim + rows() + strands * sums_pitch() + 4); }
  SB_CONSTEVAL int shared_bytes(int tokens) const {
    return by_split(lesser(round_up(tokens, 2), batch_tokens()), 2 * served_places(), batch_tokens()) * token_bytes();
  }
};

/// The row in a strand's place `i`, and also the place of row `i`.
template <DecodeConfig C>
constexpr int row_in(int strand, int i) {
  return C.scattered() ? i ^ strand % C.team_rows() : i;
}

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
  bool aligned = false;  // every row of q, k, v and the output starts on a multiple of 16 bytes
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
  static constexpr int key_factors = 0;                       // exp(Gi)
  static constexpr int query_factors = factor_bytes;          // exp(Gi)
  static constexpr int carry_factors = 2 * factor_bytes;      // exp(G64 − Gi)
  static constexpr int decay = 3 * factor_bytes;              // exp(G64), repeated to the end of a line
  static constexpr int progress = decay + quarter_bytes - 4;  // but for this word, which holds a `Progress`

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

/// How far a record has come, where the two kernels run side by side.
enum Progress : u8 { unwritten, written, taken };

/// A team of warps works out the records of one chunk, for the value heads of one key head.
struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  static constexpr int heads = 4;   // of a team at most, with a warp each
  static constexpr int warps = 12;  // of an SM, for their registers
  static constexpr int warp_bytes = 4 * Record::factor_bytes;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }

  // A team's share, after its tiles of q and k:
  SB_CONSTEVAL int factors_offset() const { return 2 * key_tile().bytes(); }
  SB_CONSTEVAL int barrier_offset() const { return factors_offset() + heads * warp_bytes; }
  SB_CONSTEVAL int team_bytes() const { return round_up(barrier_offset() + core::ring_barrier_bytes(1), 1024); }
  SB_CONSTEVAL int teams_per_sm(int team_warps) const {
    return lesser(warps / team_warps, core::sm90_shared_bytes / team_bytes());
  }
};

/// A block carries 64 rows of one head's state through a sequence's chunks.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  static constexpr int rows = core::warpgroup_rows;
  static constexpr int threads = 2 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, key_dim}; }
  SB_CONSTEVAL core::TileShape value_tile() const { return {input, chunk_tokens, rows}; }

  // A stage holds q, k, v and the record. After the stages comes the output.
  SB_CONSTEVAL int record_offset() const { return 2 * key_tile().bytes() + value_tile().bytes(); }
  SB_CONSTEVAL int stage_bytes() const { return record_offset() + Record::room; }
  SB_CONSTEVAL int stages() const { return key_dim > 128 ? 2 : 3; }
  SB_CONSTEVAL int out_offset() const { return stages() * stage_bytes(); }
  SB_CONSTEVAL int barrier_offset() const { return out_offset() + value_tile().bytes(); }
  SB_CONSTEVAL int shared_bytes() const { return barrier_offset() + core::ring_barrier_bytes(stages()); }
};

struct PrefillParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  Operands operands;
  u8* records = nullptr;  // [tiles of `chunk_tokens`, HV]
  Items items;  // tiles, key heads, and groups of their value heads; or spans, value heads, and slices of their rows
  bool aligned = false;     // every row of the output starts on a multiple of 16 bytes
  bool overlapped = false;  // the kernels run side by side, and the second waits for each record

  [[nodiscard]] constexpr u8* record(i64 tile, int head) const {
    return records + (tile * operands.heads() + head) * Record::bytes;
  }

  [[nodiscard]] constexpr void* progress(i64 tile, int head) const {
    return record(tile, head) + Record::packed_factors + Record::progress;
  }
};

}  // namespace samebits::ops::gdn
