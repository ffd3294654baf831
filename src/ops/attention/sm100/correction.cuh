// The correction warps rescale and add up a row's products with V in FP32, fold its segments, and write its results.
//
// No sum stays in the tensor core for longer than a tile, so long contexts don't depend on how it rounds.
#pragma once

#include "device/ptx/narrow.cuh"
#include "ops/attention/common/totals.cuh"
#include "ops/attention/sm100/rings.cuh"

namespace samebits::ops::attention::sm100 {

/// One item's sums, a row to a thread.
template <Config C>
class RowCorrection {
 public:
  SB_INLINE RowCorrection(Rings<C>& rings, u32 shared, int index)
      : rings_(rings), index_(index), fold_(shared + C.shared().fold + index * 16) {}

  SB_INLINE void run(const Params& p, const Work& work) {
    const Range tiles = work.tiles;
#pragma unroll 1
    for (int tile = tiles.end - 1; tile >= tiles.begin;) {
      const bool first_segment = tile == tiles.end - 1;
      if (!first_segment) set_aside();
#pragma unroll 1
      do {
        add_tile();
        --tile;
      } while (tile >= tiles.begin && !starts_segment(tile));
      if (!first_segment) fold_later_segments();
    }
    if (work.splits > 1) {
      write_split(p, work);
    } else {
      write_results(p, work);
    }
  }

 private:
  /// A tile that the row can't see leaves its reference alone, and has a product of 0.
  SB_INLINE void add_tile() {
    float stats[2];
    rings_.stats.wait_until_full();
    ptx::load_f32x2(rings_.stats.address() + index_ * C.stat_bytes, stats);
    __syncwarp();
    rings_.stats.release_and_advance();
    const float rescale = ptx::exp2(totals_.reference - stats[0]);
    totals_.reference = stats[0];
    totals_.exact = __fmaf_rn(totals_.exact, rescale, stats[1]);

    rings_.product.wait_until_full();
    enter_tmem();
#pragma unroll
    for (int column = 0; column < C.v_dim; column += 32) add_columns<32>(column, rescale, values_ + column);
    if constexpr (C.fp8()) add_columns<1>(C.ones_column() - C.product_column, rescale, &totals_.rounded);
    leave_tmem();
    rings_.product.release_and_advance();
  }

  template <int Count>
  SB_INLINE void add_columns(int first, float rescale, float* sums) const {
    float product[Count];
    ptx::tmem_load_row(product, rings_.product.address() + first);
    ptx::tmem_wait_loads();
    ptx::fence_operands(product);
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = __fmaf_rn(sums[i], rescale, product[i]);
  }

  /// The later segments' values from `column` on wait here. A thread reads only what it wrote.
  [[nodiscard]] SB_INLINE u32 fold_address(int column) const { return fold_ + column * 4 * block_rows; }

  SB_INLINE void set_aside() {
#pragma unroll
    for (int column = 0; column < C.v_dim; column += 4) ptx::store_f32x4(fold_address(column), values_ + column);
#pragma unroll
    for (float& value : values_) value = 0;
    later_ = totals_;
    totals_ = {};
  }

  SB_INLINE void fold_later_segments() {
    const Merge merge = Merge::of(later_.reference, totals_.reference);
    totals_ = merge(later_, totals_);
#pragma unroll
    for (int column = 0; column < C.v_dim; column += 4) {
      float later[4];
      ptx::load_f32x4(fold_address(column), later);
#pragma unroll
      for (int i = 0; i < 4; ++i) values_[column + i] = merge(later[i], values_[column + i]);
    }
  }

  SB_INLINE void write_split(const Params& p, const Work& work) const {
    const Row row(work, index_);
    if (!row.within(work.sequence.queries)) return;
    const int place = (row.token - work.sequence.rows.begin) * p.heads.count + row.head;
    auto* slot = reinterpret_cast<float4*>(p.slots[work.first_slot + place * work.splits]);
#pragma unroll
    for (int i = 0; i < C.v_dim; i += 4) slot[i / 4] = {values_[i], values_[i + 1], values_[i + 2], values_[i + 3]};
    slot[C.v_dim / 4] = {totals_.reference, totals_.exact, totals_.rounded, 0};
  }

  SB_INLINE void write_results(const Params& p, const Work& work) {
    const Results& results = p.results;
    const Row row(work, index_);
    const auto finish = finish_of<C.fp8()>(results, totals_, row.within(work.sequence.queries), row.head, work.kv_head);
#pragma unroll
    for (float& value : values_) value = finish.blank ? 0.0F : finish(value);
    measure_and_scale(results, values_);
    if (!row.within(work.sequence.rows)) return;
    if (results.lse.data != nullptr) {
      static_cast<float*>(results.lse.data)[offset_of(results.lse, work.q_batch, row.token, row.head)] = finish.lse;
    }
    u8* out =
        static_cast<u8*>(results.out.data) + offset_of(results.out, work.q_batch, row.token, row.head) * size_of(C.out);
    store_row(out, ptx::narrow(results.out.shape[3]), p.tma_store);
  }

  /// `aligned`: the row starts and ends on multiples of 16 bytes.
  SB_INLINE void store_row(u8* out, int columns, bool aligned) const {
    constexpr int chunk = 16 / size_of(C.out);
    if (aligned) {
#pragma unroll
      for (int column = 0; column < C.v_dim; column += chunk) {
        u32 words[4];
        pack_words<C.out>(values_ + column, words);
        if (column < columns) reinterpret_cast<uint4*>(out)[column / chunk] = {words[0], words[1], words[2], words[3]};
      }
    } else {
#pragma unroll
      for (int column = 0; column < C.v_dim; ++column) {
        if (column < columns) core::store_element<C.out>(out, column, values_[column]);
      }
    }
  }

  Rings<C>& rings_;
  int index_;
  u32 fold_;
  float values_[C.v_dim] = {};
  RowTotals totals_;
  RowTotals later_;
};

}  // namespace samebits::ops::attention::sm100
