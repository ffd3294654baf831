// A warp's products: it sums its part of the tile over all of K, in order.
#pragma once

#include "ops/gemm/common/dequantize.cuh"
#include "ops/gemm/sm80/stages.cuh"

namespace samebits::ops::gemm::sm80 {

/// Each step is read into registers while the one before it is multiplied. Before the first comes a step of zeros,
/// which changes no sum.
template <Config C>
class Multiplier {
 public:
  /// The warp's part, in blocks of `ptx::mma`. Under a gated activation, the gates' blocks come before the up values'.
  static constexpr int down = C.shape().warp_m / mma_side;
  static constexpr int across = C.shape().warp_n / mma_side;

  SB_INLINE explicit Multiplier(int warp)
      : row_(warp / C.warps_along_n() * C.shape().warp_m), column_(warp % C.warps_along_n() * half * mma_side) {}

  /// Where the part starts in the tile.
  [[nodiscard]] SB_INLINE int row() const { return row_; }
  [[nodiscard]] SB_INLINE int column() const { return column_; }

  SB_INLINE void read(const Stages<C>& stages, int step) {
    Fragments& to = fragments_[step % 2];
    const auto a = tile_of<C.shared().a>(stages);
#pragma unroll
    for (int i = 0; i < down; ++i) {
      C.gemm.a_transposed() ? a.load_transposed(to.a[i], step * step_k, row_ / mma_side + i)
                            : a.load(to.a[i], row_ + i * mma_side, step);
    }
    read_b<C.shared().b>(stages, step, 0);
    if constexpr (C.gemm.gated()) read_b<C.shared().up>(stages, step, half);
  }

  /// Multiplies the step before `step`, which for step 0 is the previous stage's last.
  SB_INLINE void multiply_previous(int step) {
    const Fragments& from = fragments_[(step + 1) % 2];
#pragma unroll
    for (int i = 0; i < down; ++i) {
#pragma unroll
      for (int j = 0; j < across; ++j) {
        ptx::mma<C.mma_type()>(C.promotes() ? partial_[i][j] : sums_[i][j], from.a[i], from.b[j]);
      }
    }
  }

  /// Follows that, in a stage that starts on a multiple of `promotion_k`. K has the extent `k`.
  SB_INLINE void promote_if_due(const Stages<C>& stages, int step, int k) {
    if (!C.promotes() || step * step_k % promotion_k != 0) return;
    const int done = stages.index() * C.shared().a.block_k + step * step_k;
    // A part past K is left out, since it would turn a sum of −0 into +0.
    if (done > 0 && done - promotion_k < k) promote(stages, step * step_k / promotion_k);
  }

  /// Takes out the sums of the first 16 rows that are left. The others move up, so that a loop needs no unrolling.
  SB_INLINE void take_rows(float (&sums)[8 * across]) {
#pragma unroll
    for (int j = 0; j < 8 * across; ++j) {
      // An H100's tensor core never gives −0. If another does, steps of zeros past K could turn that into +0, and their
      // number follows the tile.
      sums[j] = C.promotes() ? sums_[0][j / 8][j % 8] : sums_[0][j / 8][j % 8] + 0.0F;
#pragma unroll
      for (int i = 1; i < down; ++i) sums_[i - 1][j / 8][j % 8] = sums_[i][j / 8][j % 8];
    }
  }

 private:
  static constexpr int half = C.gemm.gated() ? across / 2 : across;

  struct Fragments {
    u32 a[down][4];
    u32 b[across][4];
  };

  template <OperandLayout L>
  static SB_INLINE core::sm80::Tile<L.multiplied()> tile_of(const Stages<C>& stages) {
    return {L.narrow() ? stages.widened(stages.index()) + L.widened : stages.current() + L.elements};
  }

  template <OperandLayout L>
  SB_INLINE void read_b(const Stages<C>& stages, int step, int first) {
    const auto b = tile_of<L>(stages);
#pragma unroll
    for (int j = 0; j < half; ++j) {
      u32(&to)[4] = fragments_[step % 2].b[first + j];
      L.transposed ? b.load_right_transposed(to, step * step_k, column_ / mma_side + j)
                   : b.load_right(to, column_ + j * mma_side, step);
    }
  }

  /// Where a row's FP32 scale for the stage's `part`-th promotion lies.
  template <OperandLayout L>
  static SB_INLINE u32 scale_at(const Stages<C>& stages, int part, int row) {
    return stages.current() + L.scales + 4 * (part * L.rows + row);
  }

  /// Adds the partial sums to the totals under their block scales, and starts them again.
  SB_INLINE void promote(const Stages<C>& stages, int part) {
    float of_a[2 * down];
#pragma unroll
    for (int i = 0; i < 2 * down; ++i) {
      const u32 at = scale_at<C.shared().a>(stages, part, row_ + 8 * i + core::lane_index() / 4);
      of_a[i] = scales_partial_sums(C.gemm.a_blocks) ? ptx::load_f32(at) : 1.0F;
    }
#pragma unroll
    for (int j = 0; j < 2 * across; ++j) {
      float of_b[2] = {1, 1};
      if constexpr (scales_partial_sums(C.gemm.b_blocks)) {
        const int column = column_ + j % (2 * half) * 8 + core::lane_index() % 4 * 2;
        ptx::load_f32x2(
            j < 2 * half ? scale_at<C.shared().b>(stages, part, column) : scale_at<C.shared().up>(stages, part, column),
            of_b);
      }
#pragma unroll
      for (int i = 0; i < 4 * down; ++i) {
        float& sum = sums_[i / 4][j / 2][j % 2 * 4 + i % 4];
        float& partial = partial_[i / 4][j / 2][j % 2 * 4 + i % 4];
        sum = __fmaf_rn(partial, of_a[i / 2] * of_b[i % 2], sum);
        partial = 0;
      }
    }
  }

  int row_;
  int column_;
  Fragments fragments_[2] = {};
  float sums_[down][across][8] = {};
  float partial_[down][across][8] = {};
};

}  // namespace samebits::ops::gemm::sm80
