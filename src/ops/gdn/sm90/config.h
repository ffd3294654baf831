// What the host and the two kernels of `gdn_prefill` share.
#pragma once

#include "ops/gdn/common/config.h"

namespace samebits::ops::gdn::sm90 {

/// How far a record has come, where the two kernels run side by side.
enum Progress : u8 { unwritten, written, taken };

struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm90::gdn_solve, "ops/gdn/sm90/solve.cuh", input, key_steps);

  SB_CONSTEVAL Team team() const { return {input, key_steps}; }
};

/// A block carries 64 rows of one head's state through a sequence's chunks.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  SB_KERNEL(gdn::sm90::gdn_sweep, "ops/gdn/sm90/sweep.cuh", input, state, key_dim);

  static constexpr int rows = slice_rows;
  static constexpr int threads = 2 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, key_dim}; }
  SB_CONSTEVAL core::TileShape value_tile() const { return {input, chunk_tokens, rows}; }

  // A stage holds q, k, v and the record.
  SB_CONSTEVAL int record_offset() const { return 2 * key_tile().bytes() + value_tile().bytes(); }
  SB_CONSTEVAL int stage_bytes() const { return record_offset() + Record::room; }
  SB_CONSTEVAL int stages() const { return key_dim > 128 ? 2 : 3; }

  /// Offsets in shared memory. The stages come first.
  struct Layout {
    int out;
    int barriers;
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    Allocator shared(stages() * stage_bytes());
    return {shared.take(value_tile().bytes()), shared.take(core::ring_barrier_bytes(stages())), shared.end()};
  }
};

using PrefillParams = PrefillParamsOf<TensorMap>;

}  // namespace samebits::ops::gdn::sm90
