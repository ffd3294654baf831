// Finds a grouped call's items from the offsets, in the registers of one warp.
#pragma once

#include "device/core/roles.cuh"
#include "ops/gemm/common/config.h"

namespace samebits::ops::gemm {

/// The groups' items follow one another, and then come those of the rows that no group has. The groups are cut into 32
/// chunks. Each lane remembers where the items of one end, so that a search reads only one chunk's offsets.
class GroupFinder {
 public:
  /// An item has 2^`rows_log2` rows.
  SB_INLINE GroupFinder(const Params& p, int rows_log2) : p_(p), rows_log2_(rows_log2) {
    u32 own = 0;
    int begin = offset(lane() * chunk_groups());
#pragma unroll 1
    for (int first = 0; first < chunk_groups(); first += batch) {
      int ends[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) ends[i] = offset(lane() * chunk_groups() + first + i + 1);
#pragma unroll
      for (const int end : ends) {
        own += height({begin, greater(begin, end)});
        begin = end;
      }
    }
    chunk_end_ = inclusive_sum(own);
    total_ = __shfl_sync(core::all_lanes, chunk_end_, core::warp_threads - 1);
  }

  /// Returns false if `index` is past the last item. An item outside every group has a negative `matrix`.
  SB_INLINE bool find(int index, Item& item) const {
    const u32 row = p_.schedule.columns.quotient(index);  // counted in items
    Rows rows = {};
    u32 first_row = total_;
    int group = -1;
    if (row < total_) {
      const int chunk = __popc(__ballot_sync(core::all_lanes, chunk_end_ <= row));
      const Rows own = rows_of(chunk * chunk_groups() + lane());
      const u32 before = __shfl_sync(core::all_lanes, chunk_end_, chunk - 1);
      const u32 end = (chunk > 0 ? before : 0) + inclusive_sum(height(own));
      const int owner = __popc(__ballot_sync(core::all_lanes, end <= row));
      group = chunk * chunk_groups() + owner;
      rows = {__shfl_sync(core::all_lanes, own.begin, owner), __shfl_sync(core::all_lanes, own.end, owner)};
      first_row = __shfl_sync(core::all_lanes, end, owner) - height(rows);
    } else {
      if (!p_.groups.zero_rest) return false;
      rows = {0, offset(0)};
      if (row >= first_row + height(rows)) {
        first_row += height(rows);
        rows = {offset(p_.groups.count), p_.schedule.rows};
      }
      if (row >= first_row + height(rows)) return false;
    }
    const int within = index - static_cast<int>(first_row) * p_.schedule.columns.value();
    item = {0, 0, group, rows.begin, rows.end, p_.schedule.group_coord(within, static_cast<int>(height(rows)))};
    return true;
  }

 private:
  struct Rows {
    int begin;
    int end;
  };

  static constexpr int batch = 8;  // of offsets whose loads overlap

  static SB_INLINE int lane() { return core::lane_index(); }
  [[nodiscard]] SB_INLINE int chunk_groups() const {
    return round_up(ceil_div(p_.groups.count, core::warp_threads), batch);
  }

  static SB_INLINE u32 inclusive_sum(u32 value) {
#pragma unroll
    for (int distance = 1; distance < core::warp_threads; distance *= 2) {
      const u32 earlier = __shfl_up_sync(core::all_lanes, value, distance);
      // Only offsets that fall back again and again could reach the limit.
      if (lane() >= distance) value = lesser(value + earlier, 1U << 30);
    }
    return value;
  }

  [[nodiscard]] SB_INLINE int offset(int i) const {
    const Vector& offsets = p_.groups.offsets;
    const i64 value = offsets.index_at(lesser(i, p_.groups.count) * offsets.stride);
    return static_cast<int>(clamped<i64>(value, 0, p_.schedule.rows));
  }

  /// A group past the last has no rows.
  [[nodiscard]] SB_INLINE Rows rows_of(int group) const {
    const int begin = offset(group);
    return {begin, greater(begin, offset(group + 1))};
  }

  /// How many rows of items cover `rows`.
  [[nodiscard]] SB_INLINE u32 height(Rows rows) const {
    return (rows.end - rows.begin + (1 << rows_log2_) - 1) >> rows_log2_;
  }

  const Params& p_;
  int rows_log2_;
  u32 total_ = 0;
  u32 chunk_end_ = 0;
};

/// The same for a dense call, and for one whose groups cut K.
struct DenseFinder {
  const Schedule& schedule;

  SB_INLINE bool find(int index, Item& item) const {
    item = schedule.dense_item(index);
    return true;
  }
};

/// The part of K that a group has, where groups cut K.
struct RangeOfK {
  int begin;
  int end;

  static SB_INLINE RangeOfK of_group(const Params& p, int group) {
    const auto begin = static_cast<int>(p.groups.offset(group, p.k));
    return {begin, greater(begin, static_cast<int>(p.groups.offset(group + 1, p.k)))};
  }
};

template <bool Grouped>
SB_INLINE auto item_finder(const Params& p, int block_m) {
  if constexpr (Grouped) return GroupFinder(p, __ffs(block_m * p.schedule.preferred.shape.m) - 1);
  if constexpr (!Grouped) return DenseFinder{p.schedule};
}

}  // namespace samebits::ops::gemm
