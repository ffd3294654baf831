// Attention for Hopper. Persistent blocks take 128 query rows at a time, and walk their key tiles last to first.
//
// In each step a warpgroup issues the next tile's scores together with the last tile's product with V, and then turns
// the scores into probabilities. The two warpgroups take turns to issue, so one has the tensor cores while the other
// has the exponential unit.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/config.h"
#include "ops/attention/epilogue.cuh"
#include "ops/attention/mask.cuh"
#include "ops/attention/sm90_load.cuh"
#include "ops/attention/softmax.cuh"

namespace samebits::ops::attention {

/// Warpgroup w waits for its turn at named barrier 1 + w.
template <bool On>
class Turns {
 public:
  SB_INLINE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }
  SB_INLINE void take() const { if (On) ptx::barrier_sync(1 + warpgroup_, threads); }
  SB_INLINE void pass() const { if (On) ptx::barrier_arrive(2 - warpgroup_, threads); }
  SB_INLINE void end() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int threads = 2 * core::warpgroup_threads;
  int warpgroup_;
};

template <Config C>
class Consumer {
 public:
  SB_INLINE Consumer(const Params& p, u32 shared, int warp)
      : p_(p),
        rings_(shared),
        warp_(warp),
        turns_(warp / core::warpgroup_warps),
        fold_memory_(shared + C.fold_offset() + warp * C.warp_fold_bytes()) {
    const float scale = p.scale * (p.q_scale ? *p.q_scale : 1.0F) * (p.k_scale ? *p.k_scale : 1.0F) * log2_e;
    sign_ = scale < 0 ? -1.0F : scale == 0 ? 0.0F : 1.0F;
    scale_ = scale == 0 ? 1.0F : fabsf(scale);
  }

  SB_INLINE void run() {
    const Epilogue<C> epilogue(p_, fold_memory_);
#pragma unroll 1
    while (true) {
      const Work work = rings_.work.receive();
      if (work.batch < 0) break;
      const Rows rows(p_.schedule, work, warp_);
      Segment segment;
      RowTotals totals[2];
      if (!work.tiles.empty()) attend(work.tiles, Mask(work.sequence, rows.warp_tokens, rows.token, sign_), segment, totals);
      epilogue.finish(segment.values, totals, work, rows);
    }
    turns_.end();
    if constexpr (C.tma_store) core::wait_for_staging();
  }

 private:
  static constexpr int q_steps = C.q_tile().row_bytes() / core::mma_step_bytes;
  static constexpr bool q_in_registers = C.variant & 1;
  static constexpr bool early_exp = C.variant & 2;
  static constexpr int segment_tiles = C.variant & 8 ? 1 << 20 : C.variant & 16 ? 16 : tiles_per_segment;
  static constexpr bool late_pass = C.variant & 32;

  /// The sums of the segment in progress.
  struct Segment {
    float values[C.head_dim / 2] = {};
    float max[2] = {no_maximum, no_maximum};
    float exact[2] = {};  // this lane's share
    float rounded[2] = {};
  };

  /// In FP8 each tile's product with V starts from zero and is added in FP32, as the tensor core keeps only 13 bits.
  /// The rows of ones give the last four sums.
  using TileSums = float[C.head_dim / 2 + 4];

  SB_INLINE void issue_scores(Scores& scores) const {
    const auto q = rings_.q_tile().from_row(warp_ / core::warpgroup_warps * core::warpgroup_rows);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < q_steps; ++step) {
      if constexpr (q_in_registers) {
        ptx::wgmma<C.q, C.k>(scores, q_words_[step], rings_.k_tile().along_rows(step), step > 0);
      } else {
        ptx::wgmma<C.q, C.k>(scores, q.along_rows(step), rings_.k_tile().along_rows(step), step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  SB_INLINE void issue_values(const Probabilities<C.p()>& weights, Segment& segment, TileSums& tile_sums) const {
    rings_.v.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < weights.steps; ++step) {
      if constexpr (C.fp8()) {
        ptx::wgmma<C.p(), C.v>(tile_sums, weights.words[step], rings_.v_tile().along_rows(step), step > 0);
      } else {
        ptx::wgmma<C.p(), C.v, true>(segment.values, weights.words[step], rings_.v_tile().down_columns(step), true);
      }
    }
    ptx::wgmma_commit();
  }

  SB_INLINE void release_k(bool last) {
    rings_.k.release_and_advance();
    if (!q_in_registers && last) rings_.q.release_and_advance();
  }

  /// Waits for the product with V. `shrink` is that tile's.
  SB_INLINE void collect_values(Segment& segment, TileSums& tile_sums, const float (&shrink)[2]) {
    ptx::wgmma_wait<0>();
    if constexpr (C.fp8()) ptx::pin(tile_sums);
    if constexpr (!C.fp8()) ptx::pin(segment.values);
    rings_.v.release_and_advance();
    if constexpr (C.fp8()) {
#pragma unroll
      for (int i = 0; i < C.head_dim / 2; ++i) {
        segment.values[i] = __fmaf_rn(segment.values[i], shrink[half_of(i)], tile_sums[i]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        segment.rounded[half] = __fmaf_rn(segment.rounded[half], shrink[half], tile_sums[C.head_dim / 2 + 2 * half]);
      }
    }
  }

  SB_INLINE void attend(Range tiles, const Mask& mask, Segment& segment, RowTotals (&totals)[2]) {
    Fold<C.head_dim> fold(fold_memory_);
    Probabilities<C.p()> weights;
    float shrink[2];

    rings_.q.wait_until_full();
    if constexpr (q_in_registers) {
#pragma unroll
      for (int step = 0; step < q_steps; ++step) {
        rings_.q_tile().from_row(warp_ * core::warp_rows).to_registers(step, q_words_[step]);
      }
      __syncwarp();
      rings_.q.release_and_advance();
    }

    {  // The first tile has no product with V to go with it.
      Scores scores;
      rings_.k.wait_until_full();
      turns_.take();
      issue_scores(scores);
      turns_.pass();
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      release_k(tiles.end - 1 == tiles.begin);
      mask.apply(scores, tiles.end - 1);
      raise_max<C>(scores, scale_, segment.max, shrink);
      exponentiate(scores, scale_, segment.max, shrink, segment.exact);
      weights.set(scores);
    }
    if constexpr (C.tma_store) core::wait_for_staging();  // the last item's output leaves the fold's memory

    bool pending = false;
    const auto fold_if = [&](bool due) {
      if (__builtin_expect(due, false)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          totals[half].exact = row_sum(totals[half].exact);
          totals[half].rounded = segment.rounded[half];
          segment.rounded[half] = 0;
        }
        fold.take(segment.values, totals);
        if constexpr (!C.fp8()) ptx::pin(segment.values);
      }
    };
#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      Scores scores;
      TileSums tile_sums;
      rings_.k.wait_until_full();
      turns_.take();
      issue_scores(scores);
      if constexpr ((C.variant & 256) && !C.fp8()) fold_if(pending);
      issue_values(weights, segment, tile_sums);
      if (!late_pass) turns_.pass();
      if constexpr ((C.variant & 256) && C.fp8()) fold_if(pending);
      ptx::wgmma_wait<1>();
      ptx::pin(scores);
      if (late_pass) turns_.pass();
      release_k(tile == tiles.begin);
      mask.apply(scores, tile);

      // A new segment starts from scratch, but the old one can be folded only when its last product is in.
      const bool new_segment = (tile + 1) % segment_tiles == 0;
      const float last_shrink[2] = {shrink[0], shrink[1]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        totals[half] = {segment.max[half], segment.exact[half]};
        if (new_segment) {
          segment.max[half] = no_maximum;
          segment.exact[half] = 0;
        }
      }
      raise_max<C>(scores, scale_, segment.max, shrink);
      if constexpr (early_exp) {
        exponentiate(scores, scale_, segment.max, shrink, segment.exact);
        ptx::pin(scores);
      }
      if constexpr (!(C.variant & 128)) {
        // ptxas lifts a wgmma wait to the top of its basic block. This wait passes at once, but it ends the block.
        ptx::pin(segment.max);
        ptx::pin(shrink);
        rings_.v.wait_until_full();
      }
      collect_values(segment, tile_sums, last_shrink);
      if constexpr (!C.fp8()) {
        const float factor[2] = {new_segment ? 1.0F : shrink[0], new_segment ? 1.0F : shrink[1]};
#pragma unroll
        for (int i = 0; i < C.head_dim / 2; ++i) segment.values[i] *= factor[half_of(i)];
      }
      if constexpr (!early_exp) exponentiate(scores, scale_, segment.max, shrink, segment.exact);
      weights.set(scores);
      for (auto& words : weights.words) ptx::pin(words);
      if constexpr (!C.fp8() || (C.variant & 512)) ptx::pin(segment.values);
      if constexpr (!(C.variant & 256)) fold_if(new_segment);
      pending = new_segment;
    }
    if constexpr (C.variant & 256) fold_if(pending);

    TileSums tile_sums;
    issue_values(weights, segment, tile_sums);
    collect_values(segment, tile_sums, shrink);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      totals[half] = {segment.max[half], row_sum(segment.exact[half]), segment.rounded[half]};
    }
    fold.add_to(segment.values, totals);
  }

  const Params& p_;
  Rings<C> rings_;
  int warp_;
  Turns<!(C.variant & 4)> turns_;
  u32 fold_memory_;
  float sign_;   // of the scale
  float scale_;  // positive: it takes a score to a logit in base 2
  u32 q_words_[q_steps][4];
};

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
      ptx::fill_16_bytes(shared + C.v_offset() + stage * C.v_tile().bytes() + C.v_bytes() + threadIdx.x % chunks * 16, ones);
    }
    ptx::fence_async_proxy();
  }
}

template <Config C>
__global__ void __launch_bounds__(C.threads, 1) attention_sm90(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared_bytes()>());
  const u32 shared = ptx::shared_base();
  core::run_roles<C.consumers, 240>([&] { set_up<C>(p, shared); }, [&] { Producer<C>(p, shared).run(); },
                                    [&](int warp) { Consumer<C>(p, shared, warp).run(); });
}

}  // namespace samebits::ops::attention
