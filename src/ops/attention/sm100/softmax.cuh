// The softmax warps turn scores into weights. A thread has a whole row of a tile, so it needs nothing from another.
#pragma once

#include "ops/attention/common/softmax.cuh"
#include "ops/attention/sm100/rings.cuh"

namespace samebits::ops::attention::sm100 {

/// One item's softmax.
template <Config C>
class RowSoftmax {
 public:
  SB_INLINE RowSoftmax(const Params& p, Rings<C>& rings, const Work& work, int index) : rings_(rings), index_(index) {
    const Row row(work, index);
    const float scale = p.scale * p.q_scale.f32_or(row.head, 1) * p.k_scale.f32_or(work.kv_head, 1);
    // The maximum needs a positive scale, so any other sign goes into the scores, on the masked tiles' path.
    if constexpr (C.softcap) {
      factor_ = scale / p.softcap;
      scale_ = p.softcap * log2_e;
    } else {
      factor_ = scale == 0 ? 0.0F : copysignf(1.0F, scale);
      scale_ = scale == 0 ? 1.0F : fabsf(scale * log2_e);
    }
    const bool any_signed = !C.softcap && __any_sync(core::all_lanes, scale <= 0);
    const Range all = work.sequence.visible_to_all(row.warp_tokens);
    if (!all.empty() && !any_signed) unmasked_tiles_ = {ceil_div(all.begin, key_tile), all.end / key_tile};
    visible_ = work.sequence.visible(row.token);
  }

  SB_INLINE void run(Range tiles) {
    float reference = no_maximum;
#pragma unroll 1
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      TileScores scores;
      const float tile_max = take_scores(scores, tile);
      reference = raised_reference<C.p()>(starts_segment(tile) ? no_maximum : reference, tile_max, scale_);
      const float sum = give_weights(scores, reference);
      rings_.stats.wait_until_empty();
      ptx::store_f32x2(rings_.stats.address() + index_ * C.stat_bytes, reference, sum);
      rings_.stats.publish();
      rings_.stats.advance();
    }
  }

 private:
  static constexpr int run_keys = 32;
  static constexpr int runs = key_tile / run_keys;
  using TileScores = float[runs][run_keys];

  /// Loads a tile's scores, and returns the largest. A maximum is exact in any order, so both ways to it give the same
  /// bits. The fused one sees the scores as they lie, so it serves only where none is hidden, negated or capped.
  SB_INLINE float take_scores(TileScores& scores, int tile) {
    const bool unmasked = unmasked_tiles_.contains(tile);  // the same in the whole warp
    float highest[runs];
    rings_.scores.wait_until_full();
    enter_tmem();
    if constexpr (C.fused_row_max && !C.softcap) {
      if (unmasked) {
#pragma unroll
        for (int i = 0; i < runs; ++i) ptx::tmem_load_row_max(scores[i], highest[i], address_of_run(i));
        release_scores(scores);
        ptx::fence_operands(highest);
        return largest(highest);
      }
    }
#pragma unroll
    for (int i = 0; i < runs; ++i) ptx::tmem_load_row(scores[i], address_of_run(i));
    release_scores(scores);
    if constexpr (C.softcap) {
#pragma unroll
      for (int key = 0; key < key_tile; ++key) at(scores, key) = ptx::tanh(at(scores, key) * factor_);
    }
    if (!unmasked) mask(scores, tile);
#pragma unroll
    for (int i = 0; i < runs; ++i) highest[i] = largest(scores[i]);
    return largest(highest);
  }

  SB_INLINE void release_scores(TileScores& scores) {
    ptx::tmem_wait_loads();
#pragma unroll
    for (auto& run : scores) ptx::fence_operands(run);
    leave_tmem();
    rings_.scores.release_and_advance();
  }

  SB_INLINE void mask(TileScores& scores, int tile) const {
    const auto keys_before = [](int key) { return __funnelshift_lc(0xffffffff, 0, greater(key, 0)); };
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      const int origin = tile * key_tile + i * run_keys;
      const u32 shown = keys_before(visible_.end - origin) & ~keys_before(visible_.begin - origin);
#pragma unroll
      for (int key = 0; key < run_keys; ++key) {
        const float score = C.softcap ? scores[i][key] : scores[i][key] * factor_;
        scores[i][key] = (shown & 1U << key) != 0 ? score : negative_infinity();
      }
    }
  }

  /// Stores the weights as the left operand of the product with V, the lowest key in a column's low bits. Returns their
  /// sum before rounding.
  SB_INLINE float give_weights(const TileScores& scores, float reference) {
    constexpr int run_columns = C.weight_columns() / runs;
    float sums[4] = {};
    rings_.weights.wait_until_empty();
    enter_tmem();
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      float exact[run_keys];
#pragma unroll
      for (int key = 0; key < run_keys; ++key) {
        exact[key] = ptx::exp2(__fmaf_rn(scores[i][key], scale_, -reference));
        sums[key % 4] += exact[key];
      }
      u32 words[run_columns];
      pack_words<C.p()>(exact, words);
      ptx::tmem_store_row(rings_.weights.address() + i * run_columns, words);
    }
    ptx::tmem_wait_stores();
    leave_tmem();
    rings_.weights.publish();
    rings_.weights.advance();
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  [[nodiscard]] SB_INLINE u32 address_of_run(int i) const { return rings_.scores.address() + i * run_keys; }

  static SB_INLINE float& at(TileScores& scores, int key) { return scores[key / run_keys][key % run_keys]; }

  template <int Count>
  static SB_INLINE float largest(const float (&values)[Count]) {
    float highest = values[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) highest = fmaxf(highest, values[i]);
    return highest;
  }

  Rings<C>& rings_;
  int index_;
  float factor_;          // multiplies a score before the cap; without a cap, it is the scale's sign
  float scale_;           // turns a capped and masked score into a logit in base 2. It is positive.
  Range unmasked_tiles_;  // those that hide nothing from the warp's real rows
  Range visible_;
};

}  // namespace samebits::ops::attention::sm100
