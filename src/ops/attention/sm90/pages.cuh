// Streams K and V from pages; without a table, a sequence's whole cache is one. It reads no row that the sequence can't
// see. A tile comes in boxes of 16 rows. The TMA unit takes each box that lies in one page and is all visible, and the
// warp copies the others a row at a time.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/attention/common/scheduler.cuh"
#include "ops/attention/sm90/rings.cuh"

namespace samebits::ops::attention::sm90 {

/// One warp's loads of K, of V, or of both.
template <Config C>
class PageLoader {
 public:
  SB_INLINE PageLoader(const Params& p, u32 shared) : p_(p), rings_(shared) {}

  SB_INLINE void run(bool loads_k, bool loads_v) {
#pragma unroll 1
    for (;; rings_.work.release()) {
      const Work& work = rings_.work.receive();
      if (work.q_batch < 0) break;
      live_ = work.sequence.visible_to_any(work.sequence.queries);
      kv_batch_ = work.kv_batch;
      kv_head_ = work.kv_head;
      key_row_ = work.sequence.key_row;
      // Keys that only this block reads shouldn't push anything else out of L2.
      const bool alone = work.sequence.queries.size() <= C.block_rows() >> work.pack_log2;
      policy_ = ptx::l2_policy(alone);
      const auto load_k = [&](int tile) {
        if (!loads_k) return;
        allow_next_claim<C>(rings_.claim_barrier, work.tiles, tile);
        if constexpr (C.widens()) load<false>(rings_.raw, tile);
        if constexpr (!C.widens()) load<false>(rings_.k, tile);
      };
      const auto load_v = [&](int tile) {
        if (!loads_v) return;
        if constexpr (C.converts_v()) load<true>(rings_.raw, tile);
        if constexpr (!C.converts_v()) load<true>(rings_.v, tile);
      };
      for_each_tile<C>(work.tiles, load_k, load_v);
    }
    ptx::cp_async_wait_all();
  }

 private:
  static constexpr int boxes = key_tile / C.box_rows;
  // Lanes 4b to 4b + 3 answer for box b, each for four of its rows.
  static constexpr int lanes_per_box = core::warp_threads / boxes;
  static constexpr int rows_per_lane = C.box_rows / lanes_per_box;
  using RowAddresses = const u8* [rows_per_lane];

  template <bool IsV, class Ring>
  SB_INLINE void load(Ring& ring, int tile) {
    constexpr core::TileShape shape = IsV ? C.stored_v() : C.stored_k();
    constexpr int parts = IsV ? C.v_parts() : C.k_parts();
    const View4& view = IsV ? p_.v_view : p_.k_view;
    const int first = tile * key_tile + core::lane_index() / lanes_per_box * C.box_rows;
    const CacheSlot mine = find(first);
    const bool whole = live_.contains(Range{first, first + C.box_rows}) && mine.page >= 0 &&
                       mine.row + C.box_rows <= static_cast<int>(view.shape[1]);
    const auto slot_of = [&](int box) {
      return CacheSlot{__shfl_sync(core::all_lanes, mine.page, box * lanes_per_box),
                       __shfl_sync(core::all_lanes, mine.row, box * lanes_per_box)};
    };
    const auto load_box = [&](int box, CacheSlot slot, int part) {
      core::SharedTile<shape>{ring.address()}
          .from_row(box * C.box_rows)
          .load_box(IsV ? p_.v : p_.k, {slot.page, slot.row, kv_head_, part * shape.columns}, ring.full_barrier(),
                    policy_);
    };

    if (__all_sync(core::all_lanes, whole)) {
      CacheSlot slots[boxes];
#pragma unroll
      for (int box = 0; box < boxes; ++box) slots[box] = slot_of(box);
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        ring.fill(shape.bytes(), [&](u32 /*barrier*/) {
#pragma unroll
          for (int box = 0; box < boxes; ++box) load_box(box, slots[box], part);
        });
      }
      return;
    }

    const u32 whole_boxes = __reduce_or_sync(core::all_lanes, whole ? 1 << core::lane_index() / lanes_per_box : 0);
    RowAddresses rows;
    find_rows(view, first + core::lane_index() % lanes_per_box, rows);
#pragma unroll 1
    for (int part = 0; part < parts; ++part, ring.advance()) {
      ring.wait_until_empty();
      copy_boxes<shape>({ring.address()}, view, rows, whole_boxes ^ ((1 << boxes) - 1), part);
      ptx::cp_async_mbarrier_arrive(ring.full_barrier());
      __syncwarp();
      if (ptx::elect_one())
        ptx::mbarrier_arrive_expect_tx(ring.full_barrier(), __popc(whole_boxes) * (shape.bytes() / boxes));
      for_each_bit(whole_boxes, [&](int box) {
        const CacheSlot slot = slot_of(box);
        if (ptx::elect_one()) load_box(box, slot, part);
      });
    }
  }

  template <class Visit>
  static SB_INLINE void for_each_bit(u32 bits, Visit visit) {
#pragma unroll 1
    for (; bits != 0; bits &= bits - 1) visit(__ffs(static_cast<int>(bits)) - 1);
  }

  /// A tile has a live key. Looking that one up in place of a dead one keeps the look-ups free of branches.
  [[nodiscard]] SB_INLINE CacheSlot find(int position) const {
    return p_.pages.find(kv_batch_, clamped(position, live_.begin, live_.end - 1) + key_row_);
  }

  /// Finds every fourth row from `first` on. Null stands for zeros: a row that no query sees may hold NaN, which its
  /// weight of 0 would not remove.
  SB_INLINE void find_rows(const View4& view, int first, RowAddresses& rows) const {
    CacheSlot slots[rows_per_lane];
    const auto find_each = [&] {
#pragma unroll
      for (int i = 0; i < rows_per_lane; ++i) slots[i] = find(first + i * lanes_per_box);
    };
    // Each case gets its own copy, with no test inside, so that the four reads of a table overlap.
    if (p_.pages.table) find_each();
    if (!p_.pages.table) find_each();
    const auto step = [&](int axis, int count) {
      return static_cast<u64>(view.stride[axis]) * static_cast<u32>(count);
    };
#pragma unroll
    for (int i = 0; i < rows_per_lane; ++i) {
      const u64 offset = step(0, slots[i].page) + step(1, slots[i].row) + step(2, kv_head_);
      const bool wanted = live_.contains(first + i * lanes_per_box) && slots[i].page >= 0;
      rows[i] = wanted ? static_cast<const u8*>(view.data) + offset * size_of(C.k) : nullptr;
    }
  }

  /// Neighbouring lanes copy neighbouring bytes, so the rows' addresses are passed around.
  template <core::TileShape Shape>
  static SB_INLINE void copy_boxes(core::SharedTile<Shape> stage, const View4& view, const RowAddresses& rows,
                                   u32 which, int part) {
    constexpr int lanes_per_row = greater(Shape.row_bytes() / 16, core::warp_threads / lanes_per_box);
    constexpr int rows_per_copy = core::warp_threads / lanes_per_row;
    const int my_row = core::lane_index() / lanes_per_row;
    const int byte = core::lane_index() % lanes_per_row * 16;
    const int skipped = part * Shape.row_bytes() + byte;
    const int bytes = clamped(static_cast<int>(view.shape[3]) * size_of(Shape.dtype) - skipped, 0, 16);

    const auto for_each_copy = [&](auto copy) {
      for_each_bit(which, [&](int box) {
#pragma unroll
        for (int row = 0; row < C.box_rows; row += rows_per_copy) {
          const int holder = box * lanes_per_box + row % lanes_per_box + my_row;
          const u64 from = __shfl_sync(core::all_lanes, reinterpret_cast<u64>(rows[row / lanes_per_box]), holder);
          if (byte >= Shape.row_bytes()) continue;
          copy(stage.from_row(box * C.box_rows).address + core::offset_in<Shape>(row + my_row, byte),
               reinterpret_cast<const u8*>(from));
        }
      });
    };

    // A copy that can fill in zeros takes three times the instructions.
    bool needs_zeros = bytes < 16 && byte < Shape.row_bytes();
    for (const u8* row : rows) needs_zeros |= row == nullptr;
    if (__any_sync(core::all_lanes, needs_zeros)) {
      for_each_copy([&](u32 to, const u8* row) {
        const bool reads = row != nullptr && bytes > 0;
        ptx::cp_async_16(to, reads ? row + skipped : view.data, reads ? bytes : 0);
      });
    } else {
      for_each_copy([&](u32 to, const u8* row) { ptx::cp_async_16(to, row + skipped); });
    }
  }

  const Params& p_;
  Rings<C> rings_;

  // These describe the current item.
  Range live_;  // the keys that any query of the sequence sees
  int kv_batch_ = 0;
  int kv_head_ = 0;
  int key_row_ = 0;
  u64 policy_ = 0;
};

}  // namespace samebits::ops::attention::sm90
