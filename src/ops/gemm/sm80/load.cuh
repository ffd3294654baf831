// Copies one operand's elements and block scales into the stages, and widens the elements if they are narrow.
#pragma once

#include "device/ptx/copy_lines.cuh"
#include "ops/gemm/common/dequantize.cuh"
#include "ops/gemm/common/groups.cuh"
#include "ops/gemm/sm80/stages.cuh"

namespace samebits::ops::gemm::sm80 {

/// The part of an operand that a tile needs.
struct Region {
  int outer;
  int inner;
  int row;
  int row_end;
  RangeOfK k;
};

/// Whatever lies past the end of K becomes 0 without being read, so the ring may run on there without a branch. Rows
/// past the region's end give sums that nobody stores, and keep whatever they held.
template <Config C, OperandLayout L>
class ElementCopier {
 public:
  SB_INLINE ElementCopier(const View4& view, const Region& region, int thread)
      : row_bytes_(view.stride[2] * size), rows_(region.row_end - region.row), thread_(thread) {
    const i64 first = L.transposed ? region.k.begin * view.stride[2] + region.row : region.row * view.stride[2];
    next_ = static_cast<const u8*>(view.data) +
            (region.outer * view.stride[0] + region.inner * view.stride[1] + first) * size;
    k_left_ = (region.k.end - region.k.begin) / values_in(L.type);
  }

  SB_INLINE void copy_next(u32 stage) {
    // A producer warp saves working out the sizes. In a multiplying one, the branch would cut the products' schedule.
    C.specialized() && !L.transposed && k_left_ >= L.loaded().columns ? copy<true>(stage) : copy<false>(stage);
    next_ += L.transposed ? L.block_k * row_bytes_ : L.loaded().row_bytes();
    k_left_ -= L.block_k / values_in(L.type);
  }

 private:
  static constexpr int size = size_of(L.type);

  template <bool Whole>
  SB_INLINE void copy(u32 stage) const {
    const core::sm80::Tile<L.loaded()> tile = {stage + L.elements};
    tile.template for_each_chunk<C.producer_threads()>(thread_, [&](u32 to, int row, int byte) {
      const u8* from = next_ + (row * row_bytes_ + byte);
      const int bytes = Whole ? 16 : clamped((L.transposed ? rows_ : k_left_) - byte / size, 0, 16 / size) * size;
      if constexpr (L.transposed) ptx::cp_async_16_of_line(to, from, row < k_left_ ? bytes : 0);
      if constexpr (!L.transposed) ptx::cp_async_16_of_line(to, from, bytes, row < rows_);
    });
  }

  const u8* next_;
  i64 row_bytes_;
  int rows_;
  int k_left_;  // in elements
  int thread_;
};

/// A thread copies the scales of one row, a word at a time, and widens some steps of that row.
template <Config C, OperandLayout L>
class Loader {
 public:
  SB_INLINE Loader(const View4& view, const BlockScales& scales, const Region& region, int thread)
      : elements_(view, region, thread),
        scales_(scales),
        row_(static_cast<int>(static_cast<u32>(thread) % L.rows)),
        share_(static_cast<int>(static_cast<u32>(thread) / L.rows)),
        has_row_(row_ < region.row_end - region.row) {
    if constexpr (L.blocks != Format::plain) {
      const i64 offset = scales.offset(region.outer, region.inner, region.row + row_);
      row_scales_ = static_cast<const u8*>(scales.data) + offset * size_of(scale_type(L.blocks));
      blocks_ = ceil_div(region.k.end, block_length(L.blocks));
    }
  }

  /// Stage `index` goes to the memory at `stage`. The stages come in order.
  SB_INLINE void load(u32 stage, int index) {
    elements_.copy_next(stage);
    if constexpr (scales_elements(L.blocks)) copy_byte_scales(stage + L.scales, index + 1);
    if constexpr (scales_partial_sums(L.blocks)) copy_float_scales(stage + L.scales, index * L.block_k);
  }

  /// Does the `turn`-th part of widening the current stage. There are as many turns as a stage has steps.
  SB_INLINE void widen(const Stages<C>& stages, int turn) const {
    if constexpr (L.narrow()) {
      using Of = Dequantizer<L.type, L.blocks, L.mma_type>;
      constexpr int steps = L.block_k / step_k;
      constexpr int own_steps = ceil_div(steps, sharers);
      if (turn % (steps / own_steps) != 0) return;
      const int step = share_ * own_steps + turn / (steps / own_steps);
      if (sharers > steps && step >= steps) return;
      const int block = stages.index() + 1;
      u32 scales = 0;
      if constexpr (scales_elements(L.blocks)) {
        const u32 row = stages.current() + L.scales + 4 * L.scale_words() * row_ + misalignment(block);
        scales = Of::scales(ptx::load_u8(row + step * step_k / block_length(L.blocks)), 0);
      }
      dequantize_step<Of, L.loaded(), L.multiplied()>(stages.current() + L.elements, stages.widened(block) + L.widened,
                                                      row_, step, scales);
    }
  }

 private:
  static constexpr int sharers = C.producer_threads() / L.rows;  // of a row
  static_assert(!L.narrow() || C.producer_threads() % L.rows == 0);

  /// Where in a word the row's one-byte scales of a block of K start.
  [[nodiscard]] SB_INLINE int misalignment(int block) const {
    return static_cast<int>((static_cast<u32>(reinterpret_cast<u64>(row_scales_)) + block * L.scales_in_stage()) % 4);
  }

  template <class Copy>
  SB_INLINE void for_each_own_word(Copy copy) const {
#pragma unroll
    for (int first = 0; first < L.scale_words(); first += sharers) {
      if (has_row_ && first + share_ < L.scale_words()) copy(first + share_);
    }
  }

  /// A row's words lie together. Scales past K become 0, since a NaN would spoil the zeros that they multiply.
  SB_INLINE void copy_byte_scales(u32 to, int block) const {
    for_each_own_word([&](int word) {
      const int start = block * L.scales_in_stage() - misalignment(block) + 4 * word;
      const u32 own = to + 4 * (row_ * L.scale_words() + word);
      if (start >= 0 || row_scales_ + start >= scales_.data) {
        ptx::cp_async_4(own, row_scales_ + start, clamped(blocks_ - start, 0, 4));
        return;
      }
      // The word starts before the scales do.
#pragma unroll 1
      for (int i = 0; i < start + 4; ++i) ptx::store_u8(own + i - start, i < blocks_ ? row_scales_[i] : 0);
    });
  }

  /// A stage that starts at `k` has the scales of the partial sums that are promoted during it: the one that ends at
  /// `k`, and those that end inside it. Each one's rows lie together.
  SB_INLINE void copy_float_scales(u32 to, int k) const {
    for_each_own_word([&](int word) {
      const int part = k / promotion_k - 1 + word;
      if (k % promotion_k != 0 || part < 0 || part >= blocks_) return;
      ptx::cp_async_4(to + 4 * (word * L.rows + row_), row_scales_ + 4 * scales_.stride[3] * part);
    });
  }

  ElementCopier<C, L> elements_;
  const BlockScales& scales_;
  const u8* row_scales_ = nullptr;
  int blocks_ = 0;
  int row_;
  int share_;
  bool has_row_;
};

/// One thread's share of all that fills the ring for a tile.
template <Config C>
class Producer {
 public:
  SB_INLINE Producer(const Params<C.gemm.keeps>& p, const Tile& tile, RangeOfK k, int thread)
      : a_(p.loaded.a, p.a_blocks, {tile.outer, tile.inner, tile.row, tile.row_end, k}, thread),
        b_(p.loaded.b, p.b_columns.blocks, {tile.outer, tile.matrix, tile.column, p.n, k}, thread),
        up_(p.loaded.up, p.up_columns.blocks, {tile.outer, tile.matrix, tile.column, p.n, k}, thread) {}

  /// Starts the loads of all stages but one.
  SB_INLINE void fill(Stages<C> stages) {
#pragma unroll 1
    for (int left = Stages<C>::count - 1; left > 0; --left, stages.advance()) {
      if (C.shared().a.narrow() || stages.index() >= 0) a_.load(stages.current(), stages.index());
      load_b(stages.current(), stages.index());
    }
  }

  /// A stage's work is spread over its steps, so that it runs beside their products.
  SB_INLINE void work(const Stages<C>& stages, int step) {
    const int ahead = stages.index() + Stages<C>::count - 1;
    if (step == 0) a_.load(stages.free(), ahead);
    if (step == 1) load_b(stages.free(), ahead);
    a_.widen(stages, step);
    b_.widen(stages, step);
    if constexpr (C.gemm.gated()) up_.widen(stages, step);
  }

 private:
  /// It ends the stage's group of copies.
  SB_INLINE void load_b(u32 stage, int index) {
    b_.load(stage, index);
    if constexpr (C.gemm.gated()) up_.load(stage, index);
    ptx::cp_async_commit();
  }

  Loader<C, C.shared().a> a_;
  Loader<C, C.shared().b> b_;
  Loader<C, C.gemm.gated() ? C.shared().up : C.shared().b> up_;
};

}  // namespace samebits::ops::gemm::sm80
