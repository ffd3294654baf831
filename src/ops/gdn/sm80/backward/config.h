// The portable kernels of `gdn_backward`.
#pragma once

#include "ops/gdn/common/backward/config.h"
#include "ops/gdn/sm80/config.h"

namespace samebits::ops::gdn::sm80::backward {

using namespace gdn::backward;
using gdn::backward::Record;  // and not the forward pass's

struct SolveConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm80::backward::gdn_backward_solve_sm80, "ops/gdn/sm80/backward/solve.cuh", input, key_steps);

  SB_CONSTEVAL Team team() const { return {input, key_steps}; }
};

/// A block carries a slice of the state forward through a sequence, or a slice of its gradient back.
struct SweepConfig {
  DType input = DType::bf16;
  DType state = DType::f32;
  u16 key_dim = 128;

  SB_KERNEL(gdn::sm80::backward::gdn_backward_sweep_sm80, "ops/gdn/sm80/backward/sweep.cuh", input, state, key_dim);

  SB_CONSTEVAL SweepLayout chunks() const { return {{input, chunk_tokens, key_dim}, Record::bytes}; }
  /// After the chunks comes a panel, through which the state passes on its way to a slab.
  SB_CONSTEVAL int shared_bytes() const { return chunks().bytes() + square.bytes(); }
};

/// A block works out the gradients of one chunk, for a key head and the value heads that read it.
struct ChunksConfig {
  DType input = DType::bf16;
  u8 key_steps = 8;  // of 16

  SB_KERNEL(gdn::sm80::backward::gdn_backward_chunks_sm80, "ops/gdn/sm80/backward/chunks.cuh", input, key_steps);

  static constexpr int threads = 2 * core::warpgroup_threads;

  SB_CONSTEVAL core::TileShape key_tile() const { return {input, chunk_tokens, 16 * key_steps}; }

  /// Offsets in shared memory. One slice comes first. Once a head's last slice is done, each warpgroup's vectors and
  /// pairs take the place of one slab.
  struct Layout {
    int queries;
    int query_pairs;
    int keys;
    int key_pairs;
    int terms;
    int bytes;
  };
  SB_CONSTEVAL Layout shared() const {
    const int slab = slab_bytes(16 * key_steps);
    const int slice = slice_bytes(16 * key_steps);
    return {0, key_tile().bytes(), slab, slab + key_tile().bytes(), slice, slice + GateTerms::bytes};
  }
};

using Params = ParamsOf<View4>;

}  // namespace samebits::ops::gdn::sm80::backward
