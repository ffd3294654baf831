// The main loop with intra-warpgroup overlap: it issues the next tile's scores together with the last tile's product
// with V, so that the tensor cores get both in one turn. It is for narrow 16-bit heads.
#pragma once

#include "ops/attention/common/logits.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/sm90/fold.cuh"
#include "ops/attention/sm90/rings.cuh"

namespace samebits::ops::attention::sm90 {

template <Config C>
class OverlappedMainloop {
 public:
  using Values = float[C.v_dim / 2];

  SB_INLINE OverlappedMainloop(Rings<C>& rings, const PingPong<C.consumers>& ping_pong, int warp, const Fold<C>& fold,
                               Values& values)
      : rings_(rings), ping_pong_(ping_pong), warp_(warp), fold_(fold), values_(values) {}

  /// Leaves the rows' sums of weighted values in `values`, which starts as zeros.
  SB_INLINE void run(const Params& p, const Work& work, Range tiles, RowTotals (&totals)[2]) {
    Scores first;
    rings_.q.wait_until_full();
    if constexpr (C.holds_q()) rings_.read_queries(queries_, warp_);
    issue_scores(first);
    ping_pong_.pass_turn();
    const Logits<C> logits(p, work, warp_);
    Softmax<C.p()> softmax(logits.scale());
    core::wait_for_staging();  // the last item's output leaves the fold's memory
    receive_scores<0>(first, tiles.size() == 1);
    if constexpr (C.holds_q()) rings_.q.release(0);
    logits.cap_and_mask(first, tiles.end - 1);
    softmax.raise(first);
    softmax.weigh(first, weights_);

#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      Scores scores;
      issue_scores(scores);
      issue_values(softmax);
      ping_pong_.pass_turn();
      receive_scores<1>(scores, tile == tiles.begin);
      logits.cap_and_mask(scores, tile);
      receive_values();
      weigh(softmax, scores, tile);
    }
    issue_values(softmax);
    receive_values();
    row_totals<true>(softmax.reference, softmax.sum, {}, totals);
    fold_.finish(values_, totals);
    rings_.q.advance();
  }

 private:
  SB_INLINE void issue_scores(Scores& scores) const {
    rings_.wait_for_k();
    ping_pong_.wait_turn();
    if constexpr (C.holds_q()) rings_.multiply_keys(scores, queries_);
    if constexpr (!C.holds_q()) rings_.multiply_keys(scores, warp_ / core::warpgroup_warps, 0);
  }

  /// `Pending` products were issued after these scores.
  template <int Pending>
  SB_INLINE void receive_scores(Scores& scores, bool last) {
    ptx::wgmma_wait<Pending>();
    ptx::fence_operands(scores);
    rings_.k.release_and_advance();
    if constexpr (!C.holds_q()) rings_.q.release(0, last);
  }

  SB_INLINE void weigh(Softmax<C.p()>& softmax, const Scores& scores, int tile) {
    fold_due_ = (tile + 1) % tiles_per_segment == 0;
    raised_ = false;
    if (!fold_due_ && softmax.weigh_without_raise(scores, weights_)) return;
    if (fold_due_) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        closed_reference_[half] = softmax.reference[half];
        closed_sum_[half] = softmax.sum[half];
      }
      softmax.start_segment();
    }
    raised_ = !fold_due_;
    softmax.raise(scores);
    softmax.weigh(scores, weights_);
  }

  /// First it brings the sums up to date, while the tensor core is busy with the next scores.
  SB_INLINE void issue_values(const Softmax<C.p()>& softmax) {
    rings_.wait_for_v();
    if (raised_) {
#pragma unroll
      for (int i = 0; i < C.v_dim / 2; ++i) values_[i] *= softmax.rescale[half_of(i)];
    }
    if (fold_due_) {
      RowTotals totals[2];
      row_totals<true>(closed_reference_, closed_sum_, {}, totals);
      fold_.take(values_, totals);
    }
    ptx::fence_operands(values_);
    rings_.multiply_values(values_, weights_.words, !fold_due_);
  }

  SB_INLINE void receive_values() {
    ptx::wgmma_wait<0>();
    ptx::fence_operands(values_);
    rings_.v.release_and_advance();
  }

  Rings<C>& rings_;
  const PingPong<C.consumers>& ping_pong_;
  int warp_;
  Fold<C> fold_;
  typename Rings<C>::Queries queries_;
  Weights<C.p()> weights_;
  Values& values_;
  bool raised_ = false;    // the weights have a new reference, and `values_` still has the old one
  bool fold_due_ = false;  // the weights belong to a new segment, and `values_` to the closed one
  float closed_reference_[2] = {};
  float closed_sum_[2] = {};
};

}  // namespace samebits::ops::attention::sm90
