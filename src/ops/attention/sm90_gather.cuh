// Streams K and V a row at a time, with asynchronous copies. That costs a few instructions a row, but it takes pages of
// any size at one speed, reads no row that the sequence can't see, and can convert what it reads.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/attention/sm90_convert.cuh"
#include "ops/attention/sm90_rings.cuh"

namespace samebits::ops::attention {

/// One of three warps, which take each stage's slabs in rotation. A slab that must be converted lands in the warp's
/// inbox, and stays there while the warp starts more copies: until it needs the room, or would otherwise wait.
template <Config C>
class Gatherer {
 public:
  SB_INLINE Gatherer(const Params& p, u32 shared, int warp)
      : p_(p),
        rings_(shared),
        inbox_(shared + C.inbox_offset() + warp * C.inbox_slabs() * C.slab_bytes()),
        barriers_(shared + C.loader_barriers() + warp * C.inbox_slabs() * 8),
        first_slab_(warp) {}

  SB_INLINE void run() {
#pragma unroll 1
    for (;; rings_.work.release()) {
      convert_until([&] { return rings_.work.has_message(); });
      const Work& work = rings_.work.receive();
      if (work.q_batch < 0) break;
      const Range live = work.sequence.visible_to_any(work.sequence.queries);
      for_each_stage<C>(
          work.tiles, [&](int tile, int part) { load<false>(rings_.k, work, live, tile, part); },
          [&](int tile, int part) { load<true>(rings_.v, work, live, tile, part); });
    }
    convert_until([] { return false; });
    ptx::wait_for_copies();
  }

 private:
  static_assert(C.loader_warps() == C.slabs - 1, "the warp that has a stage's first slab also has its last");

  static constexpr core::TileShape stage_shape(bool is_v) { return is_v ? C.v_stage() : C.k_stage(); }
  static constexpr core::TileShape slab_shape(bool is_v) {
    return {is_v ? C.v : C.k, C.slab_keys, is_v ? C.v_columns() : C.k_columns()};
  }

  template <bool IsV, class Ring>
  SB_INLINE void load(Ring& ring, const Work& work, Range live, int tile, int part) {
    constexpr bool converted = IsV ? C.converts_v() : C.converts_k();
    if constexpr (!converted) {
      convert_until([&] { return ring.is_empty(); });
      ring.wait_until_empty();
    }
#pragma unroll 1
    for (int slab = first_slab_; slab < C.slabs; slab += C.loader_warps()) {
      const View4& view = IsV ? p_.v_view : p_.k_view;
      const int first_byte = part * slab_shape(IsV).row_bytes();
      const u8* row = find_row(view, work, live, tile * key_tile + slab * C.slab_keys + core::lane_index());
      if constexpr (converted) {
        convert_until([&] { return started_ - converted_ < C.inbox_slabs(); });
        const u32 slot = started_++ % C.inbox_slabs();
        copy<slab_shape(IsV)>(inbox_ + slot * C.slab_bytes(), view, row, first_byte);
        ptx::arrive_after_copies(barriers_ + 8 * slot);
        labels_ = labels_ << 4 | (IsV ? 4 : 0) | slab;
      } else {
        constexpr core::TileShape stage = stage_shape(IsV);
        copy<stage>(ring.address() + slab * C.slab_keys * stage.panel_row_bytes(), view, row, first_byte);
        ptx::arrive_after_copies(ring.full_barrier());
      }
    }
    if constexpr (!converted) ring.advance();
    first_slab_ = first_slab_ == 0 ? C.loader_warps() - 1 : first_slab_ - 1;
  }

  /// Null if the row is to be zeros. A row that no query sees may hold NaN, which its weight of 0 would not remove.
  [[nodiscard]] SB_INLINE const u8* find_row(const View4& view, const Work& work, Range live, int position) const {
    if (!live.contains(position)) return nullptr;
    const Slot slot = p_.pages.find(work.kv_batch, position + work.sequence.key_row);
    if (slot.page < 0) return nullptr;
    const i64 offset = slot.page * view.stride[0] + slot.row * view.stride[1] + work.kv_head * view.stride[2];
    return static_cast<const u8*>(view.data) + offset * size_of(C.k);
  }

  /// Each lane has found one row. Neighbouring lanes copy neighbouring bytes, so the rows' addresses are passed around.
  template <core::TileShape Shape>
  static SB_INLINE void copy(u32 to, const View4& view, const u8* my_row, int first_byte) {
    constexpr int lanes_per_row = Shape.row_bytes() / 16;
    constexpr int rows_per_copy = core::warp_threads / lanes_per_row;
    const int byte = core::lane_index() % lanes_per_row * 16;
    const int bytes = clamped(static_cast<int>(view.shape[3]) * size_of(C.k) - first_byte - byte, 0, 16);
    const int first_row = core::lane_index() / lanes_per_row;
    const auto row = [&](int i) {
      return reinterpret_cast<const u8*>(__shfl_sync(core::all_lanes, reinterpret_cast<u64>(my_row), first_row + i));
    };
    // The swizzle repeats after 8 rows, and within those it is linear in the row's bits.
    const u32 origin = Shape.offset(first_row, byte);
    const auto place = [&](int i) { return to + (origin ^ Shape.offset(i % 8, 0)) + i / 8 * 8 * Shape.panel_row_bytes(); };

    if (__all_sync(core::all_lanes, my_row != nullptr && bytes == 16)) {
#pragma unroll
      for (int i = 0; i < C.slab_keys; i += rows_per_copy) ptx::copy_16_bytes(place(i), row(i) + first_byte + byte);
    } else {
#pragma unroll 2
      for (int i = 0; i < C.slab_keys; i += rows_per_copy) {
        const u8* from = row(i);
        const bool reads = from != nullptr && bytes > 0;
        ptx::copy_16_bytes(place(i), reads ? from + first_byte + byte : view.data, reads ? bytes : 0);
      }
    }
  }

  /// Converts the oldest slabs of the inbox. A consumer may be waiting for one, so this comes before any wait.
  template <class Done>
  SB_INLINE void convert_until(Done done) {
    if constexpr (C.converts_v()) {
#pragma unroll 1
      for (; converted_ != started_ && !done(); ++converted_) {
        const u32 label = labels_ >> 4 * (started_ - converted_ - 1);
        const u32 slot = converted_ % C.inbox_slabs();
        ptx::mbarrier_wait(barriers_ + 8 * slot, converted_ / C.inbox_slabs() % 2);
        if (C.converts_k() && (label & 4) == 0) {
          convert<false>(rings_.k, inbox_ + slot * C.slab_bytes(), label & 3);
        } else {
          convert<true>(rings_.v, inbox_ + slot * C.slab_bytes(), label & 3);
        }
      }
    }
  }

  template <bool IsV, class Ring>
  static SB_INLINE void convert(Ring& ring, u32 from, int slab) {
    constexpr core::TileShape shape = slab_shape(IsV);
    constexpr core::TileShape stage = stage_shape(IsV);
    ring.wait_until_empty();
    if constexpr (C.widens()) widen_slab<shape, stage>(from, ring.address(), slab);
    if constexpr (C.fp8() && IsV) transpose_slab<shape, stage>(from, ring.address(), slab);
    if (!(C.variant & 16)) ptx::fence_async_proxy();
    ring.publish();
    if (slab != 0) ring.advance();
  }

  const Params& p_;
  Rings<C> rings_;
  u32 inbox_;
  u32 barriers_;
  int first_slab_;
  u32 started_ = 0;  // slabs, counted since the launch
  u32 converted_ = 0;
  u32 labels_ = 0;  // four bits for each slab in the inbox, the newest lowest: whether it is V's, and its place
};

}  // namespace samebits::ops::attention
