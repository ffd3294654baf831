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

/// A thread copies the same 16 bytes of every few rows of a stage, and its neighbours the rest of those rows. Whatever
/// is multiplied past the end of K becomes 0 without being read, so the ring may run on there without a branch. Rows
/// past the region's end give sums that nobody stores, and keep whatever they held.
template <Config C, OperandLayout L>
class ElementCopier {
 public:
  SB_INLINE ElementCopier(const View4& view, const Region& region, int thread)
      : row_bytes_(view.stride[2] * size),
        row_(static_cast<int>(static_cast<u32>(thread) / per_row)),
        byte_(static_cast<int>(static_cast<u32>(thread) % per_row * 16)),
        rows_left_((L.transposed ? L.block_k : lesser(region.row_end - region.row, L.rows)) - row_),
        columns_(region.row_end - region.row),
        k_left_((region.k.end - region.k.begin) / values_in(L.type)) {
    const i64 row = (L.transposed ? region.k.begin : region.row) + row_;
    const i64 first = region.outer * view.stride[0] + region.inner * view.stride[1] + (L.transposed ? region.row : 0);
    next_ = static_cast<const u8*>(view.data) + (first * size + row * row_bytes_ + byte_);
  }

  /// Starts one of `parts` shares of the next stage's copies.
  SB_INLINE void copy_part(u32 stage, int part, int parts) {
    // Only a last partial sum reaches into stages that lie wholly past K. Since `rows` varies, the copies' predicates
    // are worked out in the loop, and don't take registers across it.
    const int rows = C.promotes() || k_left_ > 0 ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < copies; ++i) {
      if (i * parts / copies != part) continue;
      const int down = i * rows_at_once;
      const int bytes = own_bytes(!L.transposed ? k_left_ : row_ + down < k_left_ ? columns_ : 0);
      ptx::cp_async_16_of_line(stage + L.elements + place(down), next_ + down * row_bytes_, bytes, down < rows);
    }
    if (part < parts - 1) return;
    next_ += L.transposed ? L.block_k * row_bytes_ : L.loaded().row_bytes();
    k_left_ -= L.block_k / values_in(L.type);
  }

 private:
  static constexpr int size = size_of(L.type);
  static constexpr int per_row = L.loaded().row_bytes() / 16;
  static constexpr int rows_at_once = C.producer_threads() / per_row;
  static constexpr int copies = ceil_div(L.loaded().rows, rows_at_once);
  static_assert(C.producer_threads() % per_row == 0);

  /// How much this thread has of a row of that many elements. A choice of 16 or 0 becomes the copy's predicate, and any
  /// other size costs five instructions a copy.
  [[nodiscard]] SB_INLINE int own_bytes(int elements) const {
    if constexpr (C.gemm.aligned) return byte_ / size < elements ? 16 : 0;
    return clamped(elements - byte_ / size, 0, 16 / size) * size;
  }

  /// Where the copy goes that lies `down` rows below the thread's first. The swizzle repeats after 8 rows.
  [[nodiscard]] SB_INLINE u32 place(int down) const {
    return core::offset_in<L.loaded()>(row_ + down % 8, byte_) + down / 8 * 8 * L.loaded().panel_row_bytes();
  }

  const u8* next_;
  i64 row_bytes_;
  int row_;
  int byte_;
  int rows_left_;  // of a stage, from `row_` on
  int columns_;    // of a transposed operand
  int k_left_;     // in elements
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

  /// Starts one of `parts` shares of stage `index`, which goes to the memory at `stage`. They come in order.
  template <bool Filling>
  SB_INLINE void load(u32 stage, int index, int part, int parts) {
    elements_.copy_part(stage, part, parts);
    if (part > 0) return;
    if constexpr (scales_elements(L.blocks)) copy_byte_scales<Filling>(stage + L.scales, index + 1);
    if constexpr (scales_partial_sums(L.blocks)) copy_float_scales(stage + L.scales, index * L.block_k);
  }

  /// Does the `turn`-th part of widening the current stage. There are as many turns as a stage has steps.
  SB_INLINE void widen(const Stages<C>& stages, int turn) const {
    if constexpr (L.narrow()) {
      using Of = Dequantizer<L.type, L.blocks, L.mma_type>;
      constexpr int steps = C.steps();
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
  template <bool Filling>
  SB_INLINE void copy_byte_scales(u32 to, int block) const {
    // Only a row's first word can start before the row does, and as a rule the ring is filled past that word.
    constexpr bool past_first_word = !Filling && (Stages<C>::count - 1) * L.scales_in_stage() >= 3;
    for_each_own_word([&](int word) {
      const int start = block * L.scales_in_stage() - misalignment(block) + 4 * word;
      const u32 own = to + 4 * (row_ * L.scale_words() + word);
      if (past_first_word || start >= 0 || row_scales_ + start >= scales_.data) {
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
      load<true>(stages.current(), stages.index(), 0, 1);
    }
  }

  /// A warp that multiplies too spreads a stage's work over its steps, so that it runs beside their products.
  SB_INLINE void work(const Stages<C>& stages, int step) {
    constexpr int parts = C.specialized() ? 1 : C.steps();
    if (step < parts) load<false>(stages.free(), stages.index() + Stages<C>::count - 1, step, parts);
    a_.widen(stages, step);
    b_.widen(stages, step);
    if constexpr (C.gemm.gated()) up_.widen(stages, step);
  }

 private:
  /// The last part ends the stage's group of copies.
  template <bool Filling>
  SB_INLINE void load(u32 stage, int index, int part, int parts) {
    if (!Filling || C.shared().a.narrow() || index >= 0) a_.template load<Filling>(stage, index, part, parts);
    b_.template load<Filling>(stage, index, part, parts);
    if constexpr (C.gemm.gated()) up_.template load<Filling>(stage, index, part, parts);
    if (part == parts - 1) ptx::cp_async_commit();
  }

  Loader<C, C.shared().a> a_;
  Loader<C, C.shared().b> b_;
  Loader<C, C.gemm.gated() ? C.shared().up : C.shared().b> up_;
};

}  // namespace samebits::ops::gemm::sm80
