// Attention for Hopper. Persistent blocks take 128 query rows at a time, and walk their key tiles last to first.
//
// In each step a warpgroup issues the next tile's scores together with the last tile's product with V, and then turns
// the scores into probabilities. The two warpgroups take turns to issue, so one has the tensor cores while the other
// has the exponential unit.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/config.h"
#include "ops/attention/epilogue.cuh"
#include "ops/attention/fold.cuh"
#include "ops/attention/mask.cuh"
#include "ops/attention/sm90_load.cuh"
#include "ops/attention/softmax.cuh"

namespace samebits::ops::attention {

/// Warpgroup w waits for its turn at named barrier 1 + w.
class Turns {
 public:
  SB_INLINE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  SB_INLINE void take() const { ptx::barrier_sync(1 + warpgroup_, threads); }
  SB_INLINE void pass() const { ptx::barrier_arrive(2 - warpgroup_, threads); }
  SB_INLINE void end() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int threads = 2 * core::warpgroup_threads;
  int warpgroup_;
};

/// One warp's walk over the key tiles of an item.
template <Config C>
class Walk {
 public:
  using Values = float[C.head_dim / 2];

  SB_INLINE Walk(Rings<C>& rings, const Turns& turns, int warpgroup, float scale, u32 fold_memory, Values& values)
      : rings_(rings), turns_(turns), warpgroup_(warpgroup), softmax_(scale), fold_(fold_memory), values_(values) {}

  /// Leaves the rows' sums of weighted values in `values`, which starts as zeros.
  SB_INLINE void run(Range tiles, const Mask& mask, RowTotals (&totals)[2]) {
    rings_.q.wait_until_full();
    {
      Scores scores;
      issue_scores(scores);
      turns_.pass();
      if constexpr (C.tma_store) core::wait_for_staging();  // the last item's output leaves the fold's memory
      receive_scores<0>(scores, tiles.end - 1, tiles, mask);
      softmax_.raise(scores);
      softmax_.weigh(scores, weights_);
    }
#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      Scores scores;
      issue_scores(scores);
      issue_values();
      turns_.pass();
      receive_scores<1>(scores, tile, tiles, mask);
      weigh(scores, tile);
    }
    issue_values();
    receive_values();
    if constexpr (C.fp8()) promote();
    close_segment();
    segment_totals(totals);
    fold_.finish(values_, totals);
    rings_.q.advance();
  }

 private:
  SB_INLINE void issue_scores(Scores& scores) const {
    const auto q = rings_.q_tile().from_row(warpgroup_ * core::warpgroup_rows);
    rings_.k.wait_until_full();
    turns_.take();
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < C.q_tile().row_bytes() / core::mma_step_bytes; ++step) {
      ptx::wgmma<C.q, C.k>(scores, q.along_rows(step), rings_.k_tile().along_rows(step), step > 0);
    }
    ptx::wgmma_commit();
  }

  /// `Pending` products were issued after these scores.
  template <int Pending>
  SB_INLINE void receive_scores(Scores& scores, int tile, Range tiles, const Mask& mask) {
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores);
    rings_.k.release_and_advance();
    rings_.q.release(0, tile == tiles.begin);
    mask.apply(scores, tile);
  }

  /// Turns scores into the next weights. The product with the last ones is still running, and is received on the way.
  SB_INLINE void weigh(const Scores& scores, int tile) {
    const bool new_segment = (tile + 1) % tiles_per_segment == 0;
    if constexpr (!C.fp8()) {
      receive_values();
      raised_ = false;
      if (!new_segment && softmax_.weigh_without_raise(scores, weights_)) return;
    }
    if (new_segment) {
      close_segment();
      softmax_.start_segment();
    }
    fold_due_ = new_segment;
    raised_ = !new_segment;
    softmax_.raise(scores);
    if constexpr (C.fp8()) {
      // ptxas lifts a wgmma wait to the top of its basic block. This wait passes at once, but it ends the block.
      ptx::pin(softmax_.shrink);
      rings_.v.wait_until_full();
      receive_values();
    }
    softmax_.weigh(scores, weights_);
  }

  /// Issues the product of the weights with V. First it brings the sums up to date, while the tensor core is busy
  /// with the next scores.
  SB_INLINE void issue_values() {
    rings_.v.wait_until_full();
    if constexpr (C.fp8()) {
      promote();
      tile_shrink_[0] = softmax_.shrink[0];
      tile_shrink_[1] = softmax_.shrink[1];
    } else if (raised_) {
#pragma unroll
      for (int i = 0; i < C.head_dim / 2; ++i) values_[i] *= softmax_.shrink[half_of(i)];
    }
    const bool new_segment = fold_due_;
    if (fold_due_) {
      RowTotals totals[2];
      segment_totals(totals);
      fold_.take(values_, totals);
    }
    fold_due_ = false;

    ptx::pin(values_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < weights_.steps; ++step) {
      if constexpr (C.fp8()) {
        ptx::wgmma<C.p(), C.v>(tile_sums_, weights_.words[step], rings_.v_tile().along_rows(step), step > 0);
      } else {
        ptx::wgmma<C.p(), C.v, true>(values_, weights_.words[step], rings_.v_tile().down_columns(step),
                                     step > 0 || !new_segment);
      }
    }
    ptx::wgmma_commit();
  }

  SB_INLINE void receive_values() {
    ptx::wgmma_wait<0>();
    if constexpr (C.fp8()) ptx::pin(tile_sums_);
    if constexpr (!C.fp8()) ptx::pin(values_);
    rings_.v.release_and_advance();
  }

  /// An FP8 tensor core keeps only 13 bits, so each tile's product starts from zero, and is added here in FP32.
  SB_INLINE void promote() {
#pragma unroll
    for (int i = 0; i < C.head_dim / 2; ++i) {
      values_[i] = __fmaf_rn(values_[i], tile_shrink_[half_of(i)], tile_sums_[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rounded_[half] = __fmaf_rn(rounded_[half], tile_shrink_[half], tile_sums_[C.head_dim / 2 + 2 * half]);
    }
  }

  /// The softmax moves on to the next segment before the last product of this one is in, so its state is set aside.
  SB_INLINE void close_segment() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      closed_reference_[half] = softmax_.reference[half];
      closed_sum_[half] = softmax_.sum[half];
    }
  }

  SB_INLINE void segment_totals(RowTotals (&totals)[2]) {
    if constexpr (!C.fp8() || C.lse) across_row(closed_sum_, [](float a, float b) { return a + b; });
#pragma unroll
    for (int half = 0; half < 2; ++half) totals[half] = {closed_reference_[half], closed_sum_[half], rounded_[half]};
  }

  Rings<C>& rings_;
  const Turns& turns_;
  int warpgroup_;
  Softmax<C.p()> softmax_;
  Fold<C.head_dim> fold_;
  Weights<C.p()> weights_;
  Values& values_;
  bool raised_ = false;    // 16-bit: the weights have a new reference, and `values_` still has the old one
  bool fold_due_ = false;  // the weights belong to a new segment, and `values_` to the closed one
  float closed_reference_[2] = {};
  float closed_sum_[2] = {};

  // FP8 only: the last tile's product, whose last four sums come from V's rows of ones, and what goes with it.
  float tile_sums_[C.head_dim / 2 + 4] = {};
  float tile_shrink_[2] = {};
  float rounded_[2] = {};
};

template <Config C>
SB_INLINE void consume(const Params& p, u32 shared, int warp) {
  const int warpgroup = warp / core::warpgroup_warps;
  const u32 fold_memory = shared + C.fold_offset() + warp * C.warp_fold_bytes();
  const float scale = p.scale * (p.q_scale ? *p.q_scale : 1.0F) * (p.k_scale ? *p.k_scale : 1.0F) * log2_e;
  const float sign = scale == 0 ? 0.0F : copysignf(1.0F, scale);
  const Epilogue<C> epilogue(p, fold_memory);
  const Turns turns(warpgroup);
  Rings<C> rings(shared);

#pragma unroll 1
  for (;; rings.work.release()) {
    const Work& work = rings.work.receive();
    if (work.batch < 0) break;
    float values[C.head_dim / 2] = {};
    RowTotals totals[2];
    if (!work.tiles.empty()) {
      Walk<C>(rings, turns, warpgroup, scale == 0 ? 1.0F : fabsf(scale), fold_memory, values)
          .run(work.tiles, Mask(p.schedule, work, warp, sign), totals);
    }
    epilogue.finish(values, totals, work, Rows(p.schedule, work, warp));
  }
  turns.end();
  if constexpr (C.tma_store) core::wait_for_staging();
}

template <Config C>
SB_INLINE void set_up(const Params& p, u32 shared) {
  if (threadIdx.x == 0) {
    if (p.sequences.kv_rows > 0) {
      ptx::prefetch(p.q);
      ptx::prefetch(p.k);
      if constexpr (!C.fp8()) ptx::prefetch(p.v);
    }
    if constexpr (C.tma_store) ptx::prefetch(p.out);
    const Rings<C> rings(shared);
    rings.work.init(C.consumer_warps);
    rings.q.init(C.consumer_warps);
    rings.k.init(C.consumer_warps);
    rings.v.init(C.consumer_warps);
    ptx::mbarrier_init(shared + C.scrub_barrier(), 1);
  }
  if constexpr (C.fp8()) {
    constexpr u32 ones = C.v == DType::e4m3 ? 0x38383838 : 0x3c3c3c3c;
    constexpr int chunks = (C.v_tile().bytes() - C.v_bytes()) / 16;
    static_assert(C.stages() * chunks <= C.threads);
    const u32 stage = threadIdx.x / chunks;
    if (stage < C.stages()) {
      ptx::fill_16_bytes(shared + C.v_offset() + stage * C.v_tile().bytes() + C.v_bytes() + threadIdx.x % chunks * 16,
                         ones);
    }
    ptx::fence_async_proxy();
  }
}

template <Config C>
__global__ void __launch_bounds__(C.threads, 1) attention_sm90(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared_bytes()>());
  const u32 shared = ptx::shared_base();
  core::run_roles<C.consumers, 240>([&] { set_up<C>(p, shared); }, [&] { Producer<C>(p, shared).run(); },
                                    [&](int warp) { consume<C>(p, shared, warp); });
}

}  // namespace samebits::ops::attention
