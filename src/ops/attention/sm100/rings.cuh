// What the warps of Blackwell's attention kernel pass each other.
//
//   ring      lies in         filled by                 emptied by
//   work      shared memory   the scheduler warp        the load and MMA warps, and the 8 row warps
//   q         shared memory   the scheduler's TMA       the MMA warp's commit
//   k, v      shared memory   the load warp's TMA       the MMA warp's commit
//   scores    TMEM            the MMA warp's commit     the 4 softmax warps
//   weights   TMEM            the 4 softmax warps       the MMA warp's commit
//   stats     shared memory   the 4 softmax warps       the 4 correction warps
//   product   TMEM            the MMA warp's commit     the 4 correction warps
//
// An item with tiles takes one stage of `q`, and each of its tiles one stage of every ring below that. With MXFP8, the
// scale copier also takes the work, and fills a part of each stage of `q` and `k`.
#pragma once

#include "device/core/mailbox.cuh"
#include "device/core/ring.cuh"
#include "device/core/tile.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/tcgen05.cuh"
#include "ops/attention/sm100/config.h"

namespace samebits::ops::attention::sm100 {

template <Config C>
struct Rings {
  core::Mailbox<Work> work;
  core::Ring<1, C.q_tile().bytes(), false> q;
  core::Ring<C.stages(), C.k_stage().bytes(), false> k;
  core::Ring<C.stages(), C.v_stage().bytes(), false> v;
  core::Ring<C.row_stages, key_tile, false> scores;  // in TMEM, an address counts columns
  core::Ring<C.weight_stages(), C.weight_columns(), false> weights;
  core::Ring<C.row_stages, C.stats_stage_bytes, false> stats;
  core::Ring<1, C.v_dim, false> product;
  u32 claim_barrier;

  /// `tmem` is the first column, in the first lane that this warp addresses.
  SB_INLINE explicit Rings(u32 shared, u32 tmem = 0)
      : work(shared + C.shared().mailbox),
        q(shared, shared + C.shared().q_barriers),
        k(shared + C.shared().k, shared + C.shared().k_barriers),
        v(shared + C.shared().v, shared + C.shared().v_barriers),
        scores(tmem, shared + C.shared().scores_barriers),
        weights(tmem + C.weights_column, shared + C.shared().weights_barriers),
        stats(shared + C.shared().stats, shared + C.shared().stats_barriers),
        product(tmem + C.product_column, shared + C.shared().product_barriers),
        claim_barrier(shared + C.shared().claim_barrier) {}

  SB_INLINE void init() const {
    constexpr int commit = 1;
    work.init(C.producer_warps() - 1 + 2 * C.row_warps);
    q.init(commit, C.block_scaled() ? 2 : 1);
    k.init(commit, C.block_scaled() ? 2 : 1);
    v.init(commit);
    scores.init(C.row_warps, commit);
    weights.init(commit, C.row_warps);
    stats.init(C.row_warps, C.row_warps);
    product.init(C.row_warps, commit);
    ptx::mbarrier_init(claim_barrier, 1);
  }

  [[nodiscard]] SB_INLINE core::SharedTile<C.q_tile()> q_tile() const { return {q.address()}; }
  [[nodiscard]] SB_INLINE core::SharedTile<C.k_stage()> k_stage() const { return {k.address()}; }
  [[nodiscard]] SB_INLINE core::SharedTile<C.v_stage()> v_stage() const { return {v.address()}; }

  /// Calls `take(work)` for each of the block's items.
  template <class Take>
  SB_INLINE void for_each_item(Take take) {
#pragma unroll 1
    for (;; work.release()) {
      const Work& item = work.receive();
      if (item.q_batch < 0) return;
      take(item);
    }
  }
};

// A row warp's instructions on TMEM need all of its lanes together, which a wait at a barrier may have parted.

SB_INLINE void enter_tmem() {
  __syncwarp();
  ptx::tcgen05_fence_after_sync();
}

/// Follows the wait for the warp's loads or stores. Then one lane may arrive for all.
SB_INLINE void leave_tmem() {
  ptx::tcgen05_fence_before_sync();
  __syncwarp();
}

/// A thread's one row of an item: row r is lane r of TMEM.
struct Row {
  Range warp_tokens;
  int token;
  int head;     // always one of the tensor's
  bool exists;  // false for the spare rows of a padded pack

  SB_INLINE Row(const Work& work, int row) {
    const int first = row - core::lane_index();
    const int place = work.heads.begin + (row & ((1 << work.pack_log2) - 1));
    warp_tokens = work.tokens({first, first + core::warp_threads});
    token = work.first_token + (row >> work.pack_log2);
    head = lesser(place, work.heads.end - 1);
    exists = place < work.heads.end;
  }

  [[nodiscard]] SB_INLINE bool within(Range tokens) const { return exists && tokens.contains(token); }
};

/// Rounds the first values to `Type`, as they would lie in memory.
template <DType Type, int Words>
SB_INLINE void pack_words(const float* values, u32 (&words)[Words]) {
#pragma unroll
  for (int i = 0; i < Words; ++i, values += 4 / size_of(Type)) {
    if constexpr (Type == DType::f32) words[i] = __float_as_uint(values[0]);
    if constexpr (is_16_bit(Type)) words[i] = ptx::pack_pair<Type>(values[0], values[1]);
    if constexpr (is_fp8(Type)) words[i] = ptx::pack_quad<Type>(values[0], values[1], values[2], values[3]);
  }
}

/// Tiles go last to first, so a segment starts at its highest.
constexpr bool starts_segment(int tile) { return (tile + 1) % tiles_per_segment == 0; }

}  // namespace samebits::ops::attention::sm100
