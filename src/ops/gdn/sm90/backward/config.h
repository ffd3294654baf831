// What the host and the kernels of `gdn_backward` share.
#pragma once

#include "ops/gdn/common/backward/config.h"
#include "ops/gdn/sm90/config.h"

namespace samebits::ops::gdn::sm90::backward {

using namespace gdn::backward;
using gdn::backward::Record;  // and not the forward pass's

struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm90::backward::gdn_backward_solve, "ops/gdn/sm90/backward/solve.cuh", input, key_steps);

  /// A block is one of the forward kernel's teams.
  SB_CONSTEVAL Team team() const { return {input, key_steps}; }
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

/// A block works out the gradients of one chunk, for a key head and the value heads that read it.
struct ChunksConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm90::backward::gdn_backward_chunks, "ops/gdn/sm90/backward/chunks.cuh", input, key_steps);

  static constexpr int threads = 3 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }

  SB_CONSTEVAL int stage_bytes() const { return slice_bytes(16 * key_steps); }
  SB_CONSTEVAL int stages() const { return key_steps > 8 ? 1 : 3; }

  /// Offsets in shared memory. The stages come first.
  struct Layout {
    int queries;
    int keys;
    int query_pairs;  // a matrix of 64 × 64 from each warpgroup
    int key_pairs;
    int terms;
    int stage_barriers;
    int vector_barriers;
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    Allocator shared(stages() * stage_bytes());
    return {shared.take(key_tile().bytes()),
            shared.take(key_tile().bytes()),
            shared.take(square.bytes()),
            shared.take(square.bytes()),
            shared.take(GateTerms::bytes),
            shared.take(core::ring_barrier_bytes(stages())),
            shared.take(core::ring_barrier_bytes(1)),
            shared.end()};
  }
};

using Params = ParamsOf<TensorMap>;

}  // namespace samebits::ops::gdn::sm90::backward
