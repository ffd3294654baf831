// What the host and `gdn_decode`'s kernel share.
#pragma once

#include "ops/gdn/common/config.h"

namespace samebits::ops::gdn {

/// How `gdn_decode` shares out a head's state. The bits are the same. A K of 256 halves the rows.
enum class Split : u8 {
  steps,    // 64 rows to a block: for a few tokens
  narrow,   // 32 rows, and a producer warpgroup that prepares their tokens: for one prompt to fill the GPU
  wide,     // 128 rows, which share the cost of each token: for many prompts
  compact,  // the portable back end's `narrow`, whose batches of tokens are half as long
};

/// A block keeps some rows of one head's state in the registers of one warpgroup, 8 lanes to a row.
struct DecodeConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  bool snapshots = false;
  Split split = Split::steps;
  int key_dim = 128;

  SB_KERNEL(gdn::gdn_decode, "ops/gdn/gpu/decode.cuh", input, state, snapshots, split, key_dim);

  static constexpr int teams = core::warpgroup_threads / strands;  // a team is the 8 lanes that share some rows
  static constexpr int pass_tokens = core::warpgroup_threads / (2 * strands);  // prepared at once

  SB_CONSTEVAL int by_split(int steps, int narrow, int wide) const {
    return split == Split::steps ? steps : split == Split::wide ? wide : narrow;
  }

  SB_CONSTEVAL int terms() const { return key_dim / strands; }
  SB_CONSTEVAL int piece() const { return piece_bytes / size_of(state); }
  SB_CONSTEVAL int pieces() const { return terms() / piece(); }

  SB_CONSTEVAL int team_rows() const { return by_split(4, 2, 8) / (key_dim > 128 ? 2 : 1); }
  SB_CONSTEVAL int rows() const { return teams * team_rows(); }

  /// Each strand holds its team's rows in an order of its own. A sum over the strands is then a reduce-scatter, with
  /// fewer shuffles, but the state's loads no longer take whole lines.
  SB_CONSTEVAL bool scattered() const { return split == Split::wide; }

  SB_CONSTEVAL bool has_producer() const { return split == Split::narrow || split == Split::compact; }
  SB_CONSTEVAL int threads() const { return (has_producer() ? 2 : 1) * core::warpgroup_threads; }
  /// As many blocks as leave enough registers.
  SB_CONSTEVAL int blocks_per_sm() const { return by_split(key_dim > 128 || snapshots ? 3 : 4, 1, 2); }
  SB_CONSTEVAL int passes() const { return by_split(1, split == Split::compact ? 2 : 4, 2); }
  SB_CONSTEVAL int batch_tokens() const { return passes() * pass_tokens; }
  /// The places in each of the producer's two buffers. The last is only read, ahead of a token that never comes.
  SB_CONSTEVAL int buffer_places() const { return batch_tokens() + 1; }

  /// The distance between two strands' sums. The gap keeps their stores in different banks.
  SB_CONSTEVAL int sums_pitch() const { return rows() + greater(4, 2 * team_rows()); }
  SB_CONSTEVAL int token_bytes() const { return 4 * (2 * key_dim + rows() + strands * sums_pitch() + 4); }
  SB_CONSTEVAL int shared_bytes(int tokens) const {
    return by_split(lesser(round_up(tokens, 2), batch_tokens()), 2 * buffer_places(), batch_tokens()) * token_bytes();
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
  int long_tokens = 0;  // a span is long from this many tokens on
  Spans spans = Spans::all;
  bool aligned = false;  // every row of q, k, v and the output starts on a multiple of 16 bytes
};

}  // namespace samebits::ops::gdn
