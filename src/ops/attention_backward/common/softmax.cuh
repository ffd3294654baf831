// The arithmetic between the products: from the scores to P, and from dP to dS.
#pragma once

#include "device/ptx/approximate.cuh"
#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "ops/attention/common/rows.cuh"
#include "ops/attention_backward/common/tiles.cuh"

namespace samebits::ops::attention_backward {

using attention::half_of;

/// The thread's upper (`half` = 0) or lower row, where its warp's rows start at `warp_row`.
SB_INLINE int own_row(int warp_row, int half) { return warp_row + core::lane_index() / 4 + 8 * half; }

/// A tile of P or dS, rounded and laid out as the left operand of a product.
template <DType Type, int Columns>
struct Factors {
  u32 words[Columns / 16][4];

  /// `value(i)` is the factor in the place of the thread's sum `i`.
  SB_INLINE void set(auto value) {
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 2) words[i / 8][i / 2 % 4] = ptx::pack_pair<Type>(value(i), value(i + 1));
  }
};

/// The LSE or δ that goes with each of a thread's scores. It is that of the score's query: a row, or a column.
template <auto C>
class Statistic {
 public:
  SB_INLINE Statistic(const ParamsOf<C>& p, const float* all, const Item& item, int warp_row) {
    if constexpr (!C.keys_resident()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lesser(own_row(warp_row, half), item.sequence.rows.end - 1);
        values_[half] = all[p.statistics.index(item.batch, row, item.head)];
      }
    }
  }

  /// Reads those of the stream's current tile.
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

template <auto C>
class Softmax {
 public:
  using Sums = float[C.tile_rows / 2];
  using Rounded = Factors<C.dtype, C.tile_rows>;

  Statistic<C> lse;
  Statistic<C> delta;

  SB_INLINE Softmax(const ParamsOf<C>& p, const Item& item, int warp_row)
      : lse(p, p.statistics.lse, item, warp_row),
        delta(p, p.statistics.delta, item, warp_row),
        p_(p),
        sequence_(item.sequence),
        warp_row_(warp_row) {
    const Range all = sequence_.visible_to_all({warp_row, warp_row + core::warp_rows});
    unmasked_tiles_ =
        uniform(all.empty() ? Range{} : Range{ceil_div<int>(all.begin, C.tile_rows), all.end / C.tile_rows});
  }

  /// Computes P, and leaves each score's *slope* in its place: P, times the derivative of any softcap.
  SB_INLINE void forward(Sums& scores, int tile, Rounded& weights) const {
    if (unmasked_tiles_.contains(tile)) {
      weigh(scores, weights, [](int /*i*/) { return true; });
    } else {
      const Range columns[2] = {visible_columns(tile, 0), visible_columns(tile, 1)};
      weigh(scores, weights, [&](int i) { return columns[half_of(i)].contains(i / 4 * 8 + i % 2); });
    }
    // Within the branches, ptxas would put each conversion right behind its exponentials, where it stalls.
    if constexpr (!C.softcap) weights.set([&](int i) { return scores[i]; });
  }

  /// Computes dS from the slopes and dP.
  SB_INLINE void backward(const Sums& slopes, const Sums& grad_weights, Rounded& grad_scores) const {
    grad_scores.set([&](int i) { return slopes[i] * (grad_weights[i] - delta[i]); });
  }

 private:
  /// Those that one of the thread's rows sees, counted from the thread's first.
  [[nodiscard]] SB_INLINE Range visible_columns(int tile, int half) const {
    const int first = tile * C.tile_rows + core::lane_index() % 4 * 2;
    const Range visible = sequence_.visible(own_row(warp_row_, half));
    return {visible.begin - first, visible.end - first};
  }

  /// Under a softcap P is rounded at once, since there are no registers for it beside the slopes.
  SB_INLINE void weigh(Sums& scores, Rounded& weights, auto is_visible) const {
    const auto weight_of = [&](int i, float score) {
      const float weight = ptx::exp2(__fmaf_rn(score, p_.scale_log2, -lse[i]));
      return is_visible(i) ? weight : 0;
    };
    if constexpr (C.softcap) {
      weights.set([&](int i) {
        const float capped = ptx::tanh(scores[i] * p_.before_cap);
        const float weight = weight_of(i, capped);
        scores[i] = weight * __fmaf_rn(-capped, capped, 1);
        return weight;
      });
    } else {
#pragma unroll
      for (int i = 0; i < C.tile_rows / 2; ++i) scores[i] = weight_of(i, scores[i]);
    }
  }

  const ParamsOf<C>& p_;
  const Sequence& sequence_;
  int warp_row_;
  Range unmasked_tiles_;  // they hide nothing from the warp's real rows
};

}  // namespace samebits::ops::attention_backward
