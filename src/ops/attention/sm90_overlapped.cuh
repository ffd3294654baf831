// A walk that issues the next tile's scores together with the last tile's product with V, and then turns the scores into
// weights. The warpgroups take turns to issue.
#pragma once

#include "ops/attention/fold.cuh"
#include "ops/attention/logits.cuh"
#include "ops/attention/sm90_rings.cuh"
#include "ops/attention/softmax.cuh"

namespace samebits::ops::attention {

template <Config C>
class OverlappedWalk {
 public:
  using Values = float[C.v_dim / 2];

  SB_INLINE OverlappedWalk(Rings<C>& rings, const Turns& turns, int warpgroup, const Logits<C.softcap>& logits,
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
    {
      Scores scores;
      issue_scores(scores);
      turns_.pass();
      if constexpr (C.folds_in_shared()) core::wait_for_staging();  // the last item's output leaves the fold's memory
      receive_scores<0>(scores, tiles.end - 1, tiles);
      softmax_.raise(scores);
      softmax_.weigh(scores, weights_);
    }
#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      Scores scores;
      issue_scores(scores);
      issue_values();
      turns_.pass();
      receive_scores<1>(scores, tile, tiles);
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
    rings_.wait_for_k();
    turns_.take();
    rings_.multiply_keys(scores, warpgroup_, 0);
  }

  /// `Pending` products were issued after these scores.
  template <int Pending>
  SB_INLINE void receive_scores(Scores& scores, int tile, Range tiles) {
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores);
    rings_.k.release_and_advance();
    rings_.q.release(0, tile == tiles.begin);
    logits_.ready(scores, tile);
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
    rings_.wait_for_v();
    if constexpr (C.fp8()) {
      promote();
      tile_shrink_[0] = softmax_.shrink[0];
      tile_shrink_[1] = softmax_.shrink[1];
    } else if (raised_) {
#pragma unroll
      for (int i = 0; i < C.v_dim / 2; ++i) values_[i] *= softmax_.shrink[half_of(i)];
    }
    const bool new_segment = fold_due_;
    if (fold_due_) {
      RowTotals totals[2];
      segment_totals(totals);
      fold_.take(values_, totals);
    }
    fold_due_ = false;

    ptx::pin(values_);
    if constexpr (C.fp8()) rings_.multiply_values(tile_sums_, weights_.words, false);
    if constexpr (!C.fp8()) rings_.multiply_values(values_, weights_.words, !new_segment);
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
    for (int i = 0; i < C.v_dim / 2; ++i) {
      values_[i] = __fmaf_rn(values_[i], tile_shrink_[half_of(i)], tile_sums_[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rounded_[half] = __fmaf_rn(rounded_[half], tile_shrink_[half], tile_sums_[C.v_dim / 2 + 2 * half]);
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

  SB_INLINE void segment_totals(RowTotals (&totals)[2]) const {
    row_totals<!C.fp8() || C.lse>(closed_reference_, closed_sum_, rounded_, totals);
  }

  Rings<C>& rings_;
  const Turns& turns_;
  int warpgroup_;
  const Logits<C.softcap>& logits_;
  Softmax<C.p()> softmax_;
  Fold<C> fold_;
  Weights<C.p()> weights_;
  Values& values_;
  bool raised_ = false;    // 16-bit: the weights have a new reference, and `values_` still has the old one
  bool fold_due_ = false;  // the weights belong to a new segment, and `values_` to the closed one
  float closed_reference_[2] = {};
  float closed_sum_[2] = {};

  // FP8 only: the last tile's product, whose last four sums come from V's rows of ones, and what goes with it.
  float tile_sums_[C.v_dim / 2 + 4] = {};
  float tile_shrink_[2] = {};
  float rounded_[2] = {};
};

}  // namespace samebits::ops::attention
