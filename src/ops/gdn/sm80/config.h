// The portable kernels of `gdn_prefill`.
#pragma once

#include "ops/gdn/common/config.h"

namespace samebits::ops::gdn::sm80 {

/// The threads of a block of a solver or a sweep.
inline constexpr int block_threads = 4 * core::warp_threads;

struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm80::gdn_solve_sm80, "ops/gdn/sm80/solve.cuh", input, key_steps);

  SB_CONSTEVAL Team team() const { return {input, key_steps}; }
};

/// The shared memory of a sweep. A stage holds a chunk's k and q. Its values and its record have one place each.
struct SweepLayout {
  core::TileShape key_tile;
  int record_bytes;

  SB_CONSTEVAL int stages() const { return key_tile.columns > 128 ? 1 : 2; }
  SB_CONSTEVAL int stage_bytes() const { return 2 * key_tile.bytes(); }
  SB_CONSTEVAL int values() const { return stages() * stage_bytes(); }
  SB_CONSTEVAL int record() const { return values() + square.bytes(); }
  SB_CONSTEVAL int bytes() const { return record() + record_bytes; }
};

/// A block carries a slice of one head's state through a sequence's chunks.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  SB_KERNEL(gdn::sm80::gdn_sweep_sm80, "ops/gdn/sm80/sweep.cuh", input, state, key_dim);

  SB_CONSTEVAL SweepLayout shared() const { return {{input, chunk_tokens, key_dim}, Record::bytes}; }
};

using PrefillParams = PrefillParamsOf<View4>;

}  // namespace samebits::ops::gdn::sm80
