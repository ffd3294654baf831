// A consumer warpgroup's loop over the streamed tiles. It keeps a product in flight behind each stretch of arithmetic:
//
//   tensor cores   S   dP    dV    dK   next S
//   threads            P     dS
#pragma once

#include "device/ptx/approximate.cuh"
#include "ops/attention/common/rows.cuh"
#include "ops/attention/sm90/rings.cuh"
#include "ops/attention_backward/sm90/products.cuh"
#include "ops/attention_backward/sm90/rings.cuh"

namespace samebits::ops::attention_backward::sm90 {

using attention::half_of;
using attention::sm90::PingPong;

/// A thread's share of two resident rows' gradients, before the scale.
template <Config C>
struct Gradients {
  float x[C.has_grad_x() ? C.x_dim / 2 : 1] = {};
  float y[C.has_grad_y() ? C.y_dim / 2 : 1] = {};
};

/// The thread's upper (`half` = 0) or lower row.
SB_INLINE int own_row(const Item& item, int warp, int half) {
  return item.first_row + warp * core::warp_rows + core::lane_index() / 4 + 8 * half;
}

/// The LSE or δ that goes with each of a thread's scores. It is that of the score's query: a row, or a column.
template <Config C>
class Statistic {
 public:
  SB_INLINE Statistic(const Params& p, const float* all, const Item& item, int warp) {
    if constexpr (!C.keys_resident()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lesser(own_row(item, warp, half), item.sequence.rows.end - 1);
        values_[half] = all[p.statistics.index(item.batch, row, item.head)];
      }
    }
  }

  SB_INLINE void follow(const auto& stream) {
    if constexpr (C.keys_resident()) {
#pragma unroll
      for (int i = 0; i < C.tile_rows / 4; i += 4) {
        ptx::load_f32x4(stream.statistics() + 16 * (i + core::lane_index() % 4), values_ + i);
      }
    }
  }

  SB_INLINE float operator[](int i) const { return values_[C.keys_resident() ? i / 4 * 2 + i % 2 : half_of(i)]; }

 private:
  float values_[C.keys_resident() ? C.tile_rows / 4 : 2];
};

template <Config C>
class Mainloop {
 public:
  /// The resident rows have landed.
  SB_INLINE Mainloop(const Params& p, Rings<C>& rings, const Item& item, int warp, const PingPong<C.consumers>& ping_pong)
      : p_(p),
        rings_(rings),
        item_(item),
        warp_(warp),
        ping_pong_(ping_pong),
        lse_(p, p.statistics.lse, item, warp),
        delta_(p, p.statistics.delta, item, warp),
        x_(rings.resident_x(), warp),
        y_(rings.resident_y(), warp) {
    const int first = item.first_row + warp * core::warp_rows;
    const Range all = item.sequence.visible_to_all({first, first + core::warp_rows});
    if (!all.empty()) unmasked_tiles_ = {ceil_div<int>(all.begin, C.tile_rows), all.end / C.tile_rows};
    unmasked_tiles_ = {core::uniform(unmasked_tiles_.begin), core::uniform(unmasked_tiles_.end)};
  }

  /// `tiles` is not empty.
  SB_INLINE void run(Range tiles, Gradients<C>& gradients) {
    int tile = tiles.end - 1;
    int head = 0;
    bool first = true;
#pragma unroll 1
    do {
      step(tile, first, gradients);
      first = false;
      if (++head == streamed_heads<C>(p_)) head = 0, --tile;
    } while (tile >= tiles.begin);
    ptx::wgmma_wait<0>();
    ptx::fence_operands(gradients.x);
    ptx::fence_operands(gradients.y);
    release_previous(true);
  }

 private:
  static constexpr int count = C.tile_rows / 2;
  using Scores = float[count];

  SB_INLINE void step(int tile, bool first, Gradients<C>& gradients) {
    Scores scores;
    Scores grad_scores;  // dP, and then dS
    rings_.x.wait_until_full();
    x_.start_product(scores, rings_.x.tile());
    ptx::wgmma_wait<1>();
    release_previous(!first);
    if constexpr (C.has_grad_x()) {
      rings_.y.wait_until_full();
      y_.start_product(grad_scores, rings_.y.tile());
    }
    lse_.follow(rings_.x);
    if constexpr (C.ping_pong) ping_pong_.wait_turn();
    ptx::wgmma_wait<C.has_grad_x() ? 1 : 0>();
    ptx::fence_operands(scores);

    Scores weights;
    weigh(scores, tile, weights);
    if constexpr (C.ping_pong == 1) ptx::fence_operands(weights), ping_pong_.pass_turn();
    if constexpr (C.has_grad_y()) {
      if constexpr (!C.has_grad_x()) rings_.y.wait_until_full();
      start_gradient(gradients.y, weights, rings_.y.tile());
    }
    if constexpr (C.has_grad_x()) {
      delta_.follow(rings_.y);
      ptx::wgmma_wait<C.has_grad_y() ? 1 : 0>();
      ptx::fence_operands(grad_scores);
      if constexpr (!C.has_grad_y()) rings_.y.release(rings_.y.stage());
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float slope = C.softcap ? weights[i] * scores[i] : weights[i];
        grad_scores[i] = slope * (grad_scores[i] - delta_[i]);
      }
      start_gradient(gradients.x, grad_scores, rings_.x.tile());
    }
    if constexpr (C.ping_pong == 2) ping_pong_.pass_turn();
    rings_.x.advance();
    rings_.y.advance();
  }

  /// The last step's gradients have read their tiles.
  SB_INLINE void release_previous(bool really) const {
    rings_.x.release_previous(really);
    if constexpr (C.has_grad_y()) rings_.y.release_previous(really);
  }

  /// Computes P. Under a softcap it leaves the cap's derivative in `scores`.
  SB_INLINE void weigh(Scores& scores, int tile, Scores& weights) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float score = C.softcap ? ptx::tanh(scores[i] * p_.before_cap) : scores[i];
      weights[i] = ptx::exp2(__fmaf_rn(score, p_.scale_log2, -lse_[i]));
      if constexpr (C.softcap) scores[i] = __fmaf_rn(-score, score, 1);
    }
    if (unmasked_tiles_.contains(tile)) return;
    const int origin = tile * C.tile_rows + core::lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range visible = item_.sequence.visible(own_row(item_, warp_, half));
      const Range columns = {visible.begin - origin, visible.end - origin};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (half_of(i) == half && !columns.contains(i / 4 * 8 + i % 2)) weights[i] = 0;
      }
    }
  }

  const Params& p_;
  Rings<C>& rings_;
  const Item& item_;
  int warp_;
  const PingPong<C.consumers>& ping_pong_;
  Statistic<C> lse_;
  Statistic<C> delta_;
  Resident<C.resident_x(), C.held >= 1> x_;
  Resident<C.resident_y(), C.held >= 2 && C.has_grad_x()> y_;
  Range unmasked_tiles_;  // they hide nothing from the warp's real rows
};

}  // namespace samebits::ops::attention_backward::sm90
