// Searches a long row's elements without a sort: by rank with a radix select, or by index with a prefix sum.
//
// Each element has an integer amount: 1 to count, or its mass. With the amounts laid end to end, both searches ask
// which element a given point falls on. Every thread of the team calls, and gets the answer.
#pragma once

#include "ops/rows/gpu/reader.cuh"

namespace samebits::ops::rows {

/// Where a point fell.
struct Found {
  int index;
  u64 point;   // within that entry
  u64 amount;  // of that entry
};

SB_INLINE u64 warp_inclusive_sum(u64 value) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u64 before = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

/// The reduction instruction has 32 bits, so this sums in pieces of 24.
SB_INLINE u64 warp_sum(u64 value) {
  u64 sum = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += 24) {
    sum += u64{__reduce_add_sync(~0U, static_cast<u32>(value >> shift) & 0xFFFFFF)} << shift;
  }
  return sum;
}

/// Finds `point_of(total)` among the amounts of a warp's lanes.
template <class PointOf>
SB_INLINE Found find_lane(u64 amount, const PointOf& point_of) {
  const u64 end = warp_inclusive_sum(amount);
  const u64 point = point_of(__shfl_sync(~0U, end, 31));
  const int lane = __popc(__ballot_sync(~0U, end <= point));
  return {lane, point - __shfl_sync(~0U, end - amount, lane), __shfl_sync(~0U, amount, lane)};
}

/// Carries a search on into the group of `size` entries that it has found, whose amounts the lanes now have.
SB_INLINE Found find_within(const Found& group, int size, u64 amount) {
  const Found entry = find_lane(amount, [&](u64) { return group.point; });
  return {group.index * size + entry.index, entry.point, entry.amount};
}

template <Shape S, DType Type>
class Ranking {
 public:
  /// The high bits of `key_of` that tell this type's values apart.
  static constexpr int key_bits = Type == DType::bf16 ? 16 : Type == DType::f16 ? 24 : 32;

  static SB_INLINE u32 key(float value) { return key_of(value) >> (32 - key_bits); }
  static SB_INLINE u64 rank(float value, int index) { return rank_of(key(value), index); }
  static SB_INLINE float value_of_key(u32 key) {
    constexpr u32 sign = 1U << (key_bits - 1);
    return float_of(((key & sign) != 0 ? key ^ sign : ~key) << (32 - key_bits));
  }

  SB_INLINE Ranking(Team<S>& team, const RowReader<S, Type>& x) : team_(team), x_(x) {}

  /// The radix select, from the highest rank down to `lowest`. It returns the least rank to keep, so that
  /// `point_of(total)` is on the last element kept. Each pass finds one digit of that element's key, in a histogram of
  /// `amount(value)`.
  template <class Amount, class PointOf>
  SB_INLINE u64 cut(u64 lowest, const Amount& amount, const PointOf& point_of) {
    u32 known = 0;  // the digits so far, followed by zeros
    Found found = {};
    fill(bins, [](int) { return u64{0}; });
#pragma unroll 1
    for (int shift = key_bits - digit_bits; shift >= 0; shift -= digit_bits) {
      team_.for_each_span([&](const Span& span) {
        for_each_part(greater(known, key_in(lowest)), span, [&](const auto& values, int first) {
          const auto digit = [&](int i) {
            return rank(values[i], first + offset_in<S>(i)) >= lowest ? (key(values[i]) ^ known) >> shift : u32{digits};
          };
          add_to_histogram(digit, [&](int i) { return amount(values[i]); });
        });
      });
      found = find_digit([&](u64 total) { return shift == key_bits - digit_bits ? point_of(total) : found.point; });
      known |= static_cast<u32>(digits - 1 - found.index) << shift;
      if (warp_uniform(found.point + 1 == found.amount))
        return greater(lowest, u64{known} << 32);  // all with these digits are kept
    }
    const u64 each = amount(value_of_key(known));
    if (warp_uniform(found.amount - found.point <= each)) return greater(lowest, u64{known} << 32);
    return rank_of(known, nth_with_key(known, found.point / each));
  }

  /// The least of the `k` highest ranks, or something lower that no other rank reaches.
  SB_INLINE u64 cut_after(int k) {
    return cut(0, [](float) { return 1U; }, [&](u64) { return static_cast<u64>(k) - 1; });
  }

  /// The search by index, for the element that `point_of(total)` falls on. `amount(value, index)` is 0 below the key
  /// `floor`.
  template <class Amount, class PointOf>
  SB_INLINE int locate(u32 floor, const Amount& amount, const PointOf& point_of) {
    const u64* table = tally([&](const Span& span) {
      u64 sum = 0;
      for_each_part(floor, span, [&](const auto& values, int first) {
#pragma unroll
        for (int i = 0; i < part_length; ++i) sum += amount(values[i], first + offset_in<S>(i));
      });
      return sum;
    });
    team_.sync();
    fill_with_spans(table);
    return search_spans(amount, point_of);
  }

  // The steps of `locate`.

  /// Fills a table, for the team to read after `sync`, with the sum of `of_lane(span)` for each span.
  template <class OfLane>
  SB_INLINE const u64* tally(const OfLane& of_lane) {
    auto* table = team_.template next_table<u64>();
    team_.for_each_span([&](const Span& span) {
      const u64 sum = warp_sum(of_lane(span));
      if (team_.lane() == 0) table[span.slot] = sum;
    });
    return table;
  }

  SB_INLINE void fill_with_spans(const u64* table) const {
    fill(team_.spans(), [&](int index) { return team_.read_span(table, index); });
  }

  template <class Amount, class PointOf>
  SB_INLINE int search_spans(const Amount& amount, const PointOf& point_of) const {
    const Found span = find(team_.spans(), point_of);
    const int first = span.index * S.span();
    const int count = lesser(team_.length() - first, S.span());
    fill(count, [&](int i) { return amount(x_[first + i], first + i); });
    return first + find(count, [&](u64) { return span.point; }).index;
  }

  /// The index of the element that has this key, and `n` such before it.
  SB_INLINE int nth_with_key(u32 wanted, u64 n) {
    return locate(wanted, [&](float value, int) { return u32{key(value) == wanted}; }, [&](u64) { return n; });
  }

  // A block searches up to 1024 amounts in its shared memory, by way of the total of each 32.

  static SB_INLINE u64* amounts() { return reinterpret_cast<u64*>(words()); }

  template <class Entry>
  SB_INLINE void fill(int count, const Entry& entry) const {
#pragma unroll 1
    for (int group = team_.warp(); 32 * group < count; group += team_.warps()) {
      const int i = 32 * group + team_.lane();
      const u64 amount = amounts()[i] = i < count ? entry(i) : 0;
      if (const u64 total = warp_sum(amount); team_.lane() == 0) totals()[group] = total;
    }
    __syncthreads();
  }

  /// Adds to an amount. Call it after `fill`, and before a barrier.
  static SB_INLINE void add(int entry, u64 amount) {
    add_to(amounts() + entry, amount);
    add_to(totals() + entry / 32, amount);
  }

  template <class PointOf>
  SB_INLINE Found find(int count, const PointOf& point_of) const {
    const int lane = team_.lane();
    return team_.by_first_warp([&] {
      const Found group = find_lane(32 * lane < count ? totals()[lane] : 0, point_of);
      return find_within(group, 32, amounts()[32 * group.index + lane]);
    });
  }

 private:
  static constexpr int part_length = RowReader<S, Type>::part_length;

  /// Calls `visit(values, index)` for the parts that reach the key `floor`. Element i lies `offset_in<S>(i)` past
  /// `index`.
  template <class Visit>
  SB_INLINE void for_each_part(u32 floor, const Span& span, const Visit& visit) const {
    x_.for_each_part(span, [&](const auto& values, int first) {
      if (key(values.largest()) >= floor) visit(values, span.first + first * S.lanes);
    });
  }

  // Lanes spread over copies of each bin, since a row's first digits are few. A bin is two words, because shared memory
  // has no atomic addition of 64 bits.
  static constexpr int copies = 4;
  static constexpr int bins = digits * copies;
  static_assert(bins == cluster_span && S.span() == cluster_span);

  /// The block's histogram, or else the amounts that `find` searches.
  static SB_INLINE u32* words() {
    __shared__ __align__(16) u32 scratch[2 * bins];
    return scratch;
  }

  static SB_INLINE void add_to(u64* sum, u64 amount) {
    auto* halves = reinterpret_cast<u32*>(sum);
    const u32 before = atomicAdd(halves, static_cast<u32>(amount));
    atomicAdd(halves + 1, static_cast<u32>((amount + before) >> 32));
  }

  static SB_INLINE u64* totals() {
    __shared__ u64 of_groups[32];
    return of_groups;
  }

  /// A digit's first copy, counted from `first`.
  template <class Digit>
  static SB_INLINE u32* bin(u32* first, Digit digit) {
    const Digit offset = digit * copies;
    return first + offset;
  }

  /// Adds those of a part's amounts whose digit is in range. Several go through each stage, to overlap their latencies.
  template <class Digit, class Amount>
  static SB_INLINE void add_to_histogram(const Digit& digit, const Amount& amount) {
    constexpr int together = 4;
    u32* own = words() + threadIdx.x % copies;
#pragma unroll
    for (int first = 0; first < part_length; first += together) {
      u32 at[together];
      u32 least = digits;
#pragma unroll
      for (int i = 0; i < together; ++i) least = lesser(least, at[i] = digit(first + i));
      if (least == digits) continue;
      decltype(amount(0)) sums[together];
      u32 before[together] = {};
#pragma unroll
      for (int i = 0; i < together; ++i) sums[i] = amount(first + i);
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (at[i] < digits) before[i] = atomicAdd(bin(own, at[i]), static_cast<u32>(sums[i]));
      }
#pragma unroll
      for (int i = 0; i < together && sizeof sums[0] == 8; ++i) {
        const auto high = static_cast<u32>((u64{sums[i]} + before[i]) >> 32);
        if (at[i] < digits && high != 0) atomicAdd(bin(own + bins, at[i]), high);
      }
    }
  }

  /// Empties the team's histograms, and searches their sum from the highest digit down. Blocks also publish the total
  /// of each 32 digits, so that they read only one such group from each other.
  template <class PointOf>
  SB_INLINE Found find_digit(const PointOf& point_of) {
    const int lane = team_.lane();
    auto* table = team_.template next_table<u64>();
    __syncthreads();
#pragma unroll 1
    for (int group = team_.warp(); group < digit_groups; group += team_.warps()) {
      u32* low = bin(words(), digits - 1 - 32 * group - lane);
      u64 sum = 0;
#pragma unroll
      for (int copy = 0; copy < copies; ++copy) {
        sum += u64{low[bins + copy]} << 32 | low[copy];
        low[bins + copy] = low[copy] = 0;
      }
      table[32 * group + lane] = sum;
      if (const u64 total = warp_inclusive_sum(sum); lane == 31) table[digits + group] = total;
    }
    team_.sync();

    const auto over_blocks = [&](int entry) {
      return team_.sum_over_blocks([&](int block) { return team_.read(table + entry, block); });
    };
    return team_.by_first_warp([&] {
      const Found group = find_lane(lane < digit_groups ? over_blocks(digits + lane) : 0, point_of);
      return find_within(group, 32, over_blocks(32 * group.index + lane));
    });
  }

  Team<S>& team_;
  const RowReader<S, Type>& x_;
};

}  // namespace samebits::ops::rows
