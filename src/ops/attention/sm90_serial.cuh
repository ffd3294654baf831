// A walk that holds one product at a time: scores, then softmax, then the product with V. The other warpgroup has the
// tensor cores during the softmax. Its arithmetic is that of the overlapped walk.
#pragma once

#include "ops/attention/fold.cuh"
#include "ops/attention/logits.cuh"
#include "ops/attention/sm90_rings.cuh"
#include "ops/attention/softmax.cuh"

namespace samebits::ops::attention {

template <Config C>
class SerialWalk {
 public:
  using Values = float[C.v_dim / 2];

  SB_INLINE SerialWalk(Rings<C>& rings, const Turns& turns, int warpgroup, const Logits<C.softcap>& logits,
                       const Fold<C>& fold, Values& values)
      : rings_(rings),
        turns_(turns),
        warpgroup_(warpgroup),
        logits_(logits),
        softmax_(logits.scale()),
        fold_(fold),
        values_(values) {}

  /// Leaves the rows' sums of weighted values in `values`, which starts as zeros.
  SB_INLINE void run(Range tiles, RowTotals (&totals)[2]) {
    rings_.q.wait_until_full();
#pragma unroll 1
    for (int tile = tiles.end - 1;; --tile) {
      Scores scores;
      multiply_keys(scores);
      rings_.q.release(0, tile == tiles.begin);

      Weights<C.p()> weights;
      if constexpr (C.variant % 4 == 1) turns_.take();
      ptx::pin(scores);
      logits_.ready(scores, tile);
      softmax_.raise(scores);
      if constexpr (C.variant % 4 == 0) turns_.take();
      ptx::pin(softmax_.reference);
      softmax_.weigh(scores, weights);
      if constexpr (C.variant % 4 == 2) turns_.take();
      if constexpr (C.variant % 4 == 2) turns_.pass();

      if constexpr (C.fp8()) promote_values(weights);
      if constexpr (!C.fp8()) accumulate_values(weights);

      if (tile == tiles.begin) break;
      if (tile % tiles_per_segment == 0) {
        if constexpr (C.folds_in_shared()) core::wait_for_staging();  // the last item's output leaves the fold's memory
        segment_totals(totals);
        fold_.take(values_, totals);
        softmax_.start_segment();
      }
    }
    segment_totals(totals);
    fold_.finish(values_, totals);
    rings_.q.advance();
  }

 private:
  static constexpr int part_sums = C.v_columns() / 2;

  /// Calls `issue(part)` on each of a tile's stages. One is issued before the last is done.
  template <int Parts, class Ring, class Issue>
  static SB_INLINE void for_each_part(Ring& ring, Issue issue) {
    int previous = 0;
#pragma unroll
    for (int part = 0; part < Parts; ++part, ring.advance()) {
      issue(part);
      if (part > 0) {
        ptx::wgmma_wait<1>();
        ring.release(previous);
      }
      previous = ring.stage();
    }
    ptx::wgmma_wait<0>();
    ring.release(previous);
  }

  SB_INLINE void multiply_keys(Scores& scores) {
    for_each_part<C.k_parts()>(rings_.k, [&](int part) {
      rings_.wait_for_k();
      rings_.multiply_keys(scores, warpgroup_, part);
    });
    ptx::pin(scores);
  }

  /// 16-bit: the tensor core's accumulator carries the segment's sums. A new segment's `shrink` is 0, and unless the
  /// weights' type is too narrow for a new logit it is otherwise 1.
  SB_INLINE void accumulate_values(const Weights<C.p()>& weights) {
    if (__any_sync(core::all_lanes, softmax_.shrink[0] != 1.0F || softmax_.shrink[1] != 1.0F)) {
#pragma unroll
      for (int i = 0; i < C.v_dim / 2; ++i) values_[i] *= softmax_.shrink[half_of(i)];
    }
    ptx::pin(values_);
    for_each_part<C.v_parts()>(rings_.v, [&](int part) {
      rings_.wait_for_v();
      rings_.multiply_values(reinterpret_cast<float(&)[part_sums]>(values_[part * part_sums]), weights.words, true);
      if (part == 0 && C.variant % 4 != 2) turns_.pass();
    });
    ptx::pin(values_);
  }

  /// An FP8 tensor core keeps only 13 bits, so each tile's product starts from zero, and is added here in FP32.
  SB_INLINE void promote_values(const Weights<C.p()>& weights) {
#pragma unroll
    for (int part = 0; part < C.v_parts(); ++part) {
      float sums[part_sums + 4];  // the last four come from V's rows of ones
      rings_.wait_for_v();
      rings_.multiply_values(sums, weights.words, false);
      if (part == 0 && C.variant % 4 != 2) turns_.pass();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      rings_.v.release_and_advance();
#pragma unroll
      for (int i = 0; i < part_sums; ++i) {
        float& value = values_[part * part_sums + i];
        value = __fmaf_rn(value, softmax_.shrink[half_of(i)], sums[i]);
      }
#pragma unroll
      for (int half = 0; half < 2 && part == 0; ++half) {
        rounded_[half] = __fmaf_rn(rounded_[half], softmax_.shrink[half], sums[part_sums + 2 * half]);
      }
      ptx::pin(values_);
    }
  }

  SB_INLINE void segment_totals(RowTotals (&totals)[2]) const {
    row_totals<!C.fp8() || C.lse>(softmax_.reference, softmax_.sum, rounded_, totals);
  }

  Rings<C>& rings_;
  const Turns& turns_;
  int warpgroup_;
  const Logits<C.softcap>& logits_;
  Softmax<C.p()> softmax_;
  Fold<C> fold_;
  Values& values_;
  float rounded_[2] = {};
};

}  // namespace samebits::ops::attention
