// Streams K and V from pages; without a table, a sequence's whole cache is one. It reads no row that the sequence can't
// see. A tile comes as TMA boxes of 16 rows, if each of those lies in one page. Otherwise it comes a row at a time.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/attention/sm90_rings.cuh"

namespace samebits::ops::attention {

/// One warp's loads of K, of V, or of both.
template <Config C>
class PageLoader {
 public:
  SB_INLINE PageLoader(const Params& p, u32 shared) : p_(p), rings_(shared) {}

  template <bool LoadsK, bool LoadsV>
  SB_INLINE void run() {
#pragma unroll 1
    for (;; rings_.work.release()) {
      const Work& work = rings_.work.receive();
      if (work.q_batch < 0) break;
      const Range live = work.sequence.visible_to_any(work.sequence.queries);
      const auto load_k = [&](int tile) {
        if constexpr (LoadsK) rings_.ask_for_work(work.tiles, tile);
        if constexpr (LoadsK && C.widens()) load<false>(rings_.inbox, work, live, tile);
        if constexpr (LoadsK && !C.widens()) load<false>(rings_.k, work, live, tile);
      };
      const auto load_v = [&](int tile) {
        if constexpr (LoadsV && C.converts_v()) load<true>(rings_.inbox, work, live, tile);
        if constexpr (LoadsV && !C.converts_v()) load<true>(rings_.v, work, live, tile);
      };
      for_each_tile<C>(work.tiles, load_k, load_v);
    }
    ptx::wait_for_copies();
  }

 private:
  static constexpr int boxes = key_tile / C.box_rows;
  static constexpr int rows_per_lane = key_tile / core::warp_threads;

  template <bool IsV, class Ring>
  SB_INLINE void load(Ring& ring, const Work& work, Range live, int tile) {
    constexpr core::TileShape shape = IsV ? C.stored_v() : C.stored_k();
    constexpr int parts = IsV ? C.v_parts() : C.k_parts();
    const View4& view = IsV ? p_.v_view : p_.k_view;
    Slot box = {-1, 0};
    if (live.contains(keys_of_tile(tile))) box = find(work, tile * key_tile + core::lane_index() % boxes * C.box_rows);
    if (__all_sync(core::all_lanes, box.page >= 0 && box.row + C.box_rows <= static_cast<int>(view.shape[1]))) {
      load_boxes<shape, parts>(ring, IsV ? p_.v : p_.k, box, work.kv_head);
    } else {
      load_rows<shape, parts>(ring, view, work, live, tile);
    }
  }

  [[nodiscard]] SB_INLINE Slot find(const Work& work, int position) const {
    return p_.pages.find(work.kv_batch, position + work.sequence.key_row);
  }

  /// Lane i has found box i.
  template <core::TileShape Shape, int Parts, class Ring>
  static SB_INLINE void load_boxes(Ring& ring, const TensorMap& map, Slot mine, int kv_head) {
    Slot slots[boxes];
#pragma unroll
    for (int i = 0; i < boxes; ++i) {
      slots[i] = {__shfl_sync(core::all_lanes, mine.page, i), __shfl_sync(core::all_lanes, mine.row, i)};
    }
#pragma unroll 1
    for (int part = 0; part < Parts; ++part) {
      ring.fill(Shape.bytes(), [&](u32 barrier) {
#pragma unroll
        for (int i = 0; i < boxes; ++i) {
          core::Tile<Shape>{ring.address()}
              .from_row(i * C.box_rows)
              .template load<1>(map, {slots[i].page, slots[i].row, kv_head, part * Shape.columns}, barrier);
        }
      });
    }
  }

  /// A row that no query sees becomes zeros. It may hold NaN, which its weight of 0 would not remove.
  template <core::TileShape Shape, int Parts, class Ring>
  SB_INLINE void load_rows(Ring& ring, const View4& view, const Work& work, Range live, int tile) const {
    // A tile has a live row, and looking that one up for the others keeps the look-ups free of branches.
    const u8* rows[rows_per_lane];
#pragma unroll
    for (int i = 0; i < rows_per_lane; ++i) {
      const int position = tile * key_tile + i * core::warp_threads + core::lane_index();
      const Slot slot = find(work, clamped(position, live.begin, live.end - 1));
      const i64 offset = slot.page * view.stride[0] + slot.row * view.stride[1] + work.kv_head * view.stride[2];
      const u8* row = static_cast<const u8*>(view.data) + offset * size_of(Shape.dtype);
      rows[i] = live.contains(position) && slot.page >= 0 ? row : nullptr;
    }
#pragma unroll 1
    for (int part = 0; part < Parts; ++part, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll
      for (int i = 0; i < rows_per_lane; ++i) {
        copy<Shape>(core::Tile<Shape>{ring.address()}.from_row(i * core::warp_threads).address, view, rows[i], part);
      }
      ptx::hold_for_copies(ring.full_barrier());
      ring.publish();
    }
  }

  /// Copies 32 rows, of which each lane has found one. Neighbouring lanes copy neighbouring bytes, so the rows'
  /// addresses are passed around.
  template <core::TileShape Shape>
  static SB_INLINE void copy(u32 to, const View4& view, const u8* my_row, int part) {
    constexpr int lanes_per_row = Shape.row_bytes() / 16;
    constexpr int rows_per_copy = core::warp_threads / lanes_per_row;
    const int first_row = core::lane_index() / lanes_per_row;
    const int byte = core::lane_index() % lanes_per_row * 16;
    const int skipped = part * Shape.row_bytes() + byte;
    const int bytes = clamped(static_cast<int>(view.shape[3]) * size_of(Shape.dtype) - skipped, 0, 16);
    const auto row = [&](int i) {
      return reinterpret_cast<const u8*>(__shfl_sync(core::all_lanes, reinterpret_cast<u64>(my_row), first_row + i));
    };
    // The swizzle repeats after 8 rows, and within those it is linear in the row's bits.
    const u32 origin = Shape.offset(first_row, byte);
    const auto place = [&](int i) { return to + (origin ^ Shape.offset(i % 8, 0)) + i / 8 * 8 * Shape.panel_row_bytes(); };

    if (__all_sync(core::all_lanes, my_row != nullptr && bytes == 16)) {
#pragma unroll
      for (int i = 0; i < core::warp_threads; i += rows_per_copy) ptx::copy_16_bytes(place(i), row(i) + skipped);
    } else {
#pragma unroll 2
      for (int i = 0; i < core::warp_threads; i += rows_per_copy) {
        const u8* from = row(i);
        const bool reads = from != nullptr && bytes > 0;
        ptx::copy_16_bytes(place(i), reads ? from + skipped : view.data, reads ? bytes : 0);
      }
    }
  }

  const Params& p_;
  Rings<C> rings_;
};

}  // namespace samebits::ops::attention
