// The kernel that finds a row's highest elements.
#pragma once

#include "ops/rows/gpu/shortlist.cuh"

namespace samebits::ops::rows {

/// Copies the bits of element `index` to place `column` of the results.
template <DType Type>
SB_INLINE void write_winner(const TopKParams& params, const Row& row, int column, int index) {
  if constexpr (Type == DType::f32) {
    static_cast<u32*>(params.values.at(row))[column] = static_cast<const u32*>(params.x.at(row))[index];
  } else {
    static_cast<u16*>(params.values.at(row))[column] = static_cast<const u16*>(params.x.at(row))[index];
  }
  params.indices.set_index(row, column, index);
}

template <int Lanes, class Rank>
SB_INLINE Rank highest_across(Rank rank) {
  if constexpr (Lanes < 32) {
#pragma unroll
    for (int bit = 1; bit < Lanes; bit *= 2) rank = greater(rank, __shfl_xor_sync(~0U, rank, bit));
    return rank;
  } else if constexpr (sizeof rank == 4) {
    return __reduce_max_sync(~0U, rank);
  } else {
    const u32 high = __reduce_max_sync(~0U, key_in(rank));
    return u64{high} << 32 | __reduce_max_sync(~0U, key_in(rank) == high ? static_cast<u32>(rank) : 0);
  }
}

inline constexpr u32 index_mask = 1023;  // of a row that lanes hold

/// A rank in one word: the index takes the place of the key's low bits, which say nothing in a 16-bit type.
SB_INLINE u32 short_rank(float value, int index) { return (key_of(value) | index_mask) ^ index; }
SB_INLINE u64 full_rank(float value, int index) { return rank_of(key_of(value), index); }

/// Finds a router's few winners, one in each round. Once the last winner is subtracted, the ranks below it wrap around
/// to the top, in order. Each lane takes a winner in turn, and then all call `take(place, index)`.
template <Shape S, DType Type, class RankOf, class Take>
SB_INLINE void find_in_rounds(const Fragment<S, Type>& values, int k, RankOf rank_of, const Take& take) {
  static_assert(S.span() <= index_mask + 1);
  const int lane = Team<S>::lane();
  using Rank = decltype(rank_of(0, 0));
  Rank ranks[S.per_lane()];
#pragma unroll
  for (int i = 0; i < S.per_lane(); ++i) ranks[i] = rank_of(values[i], lane * S.run + offset_in<S>(i));

  Rank last = 0;
#pragma unroll 1
  for (int first = 0; first < k; first += S.lanes) {
    Rank mine = 0;
#pragma unroll 1
    for (int round = 0; round < lesser<int>(S.lanes, k - first); ++round) {
      Rank best = 0;
#pragma unroll
      for (const Rank candidate : ranks) best = greater<Rank>(best, candidate - last);
      last += highest_across<S.lanes>(best);
      if (round <= lane) mine = last;
    }
    take(first + lane, static_cast<int>(~mine & index_mask));
  }
}

/// Whether the lanes' winners are in order, and just `count` of the row's elements reach the last of them.
template <Shape S, DType Type>
SB_INLINE bool are_winners(const Fragment<S, Type>& values, u64 rank, int count) {
  const u64 lowest = __shfl_sync(~0U, rank, S.lanes - 1, S.lanes);
  const bool in_order = rank >= __shfl_down_sync(~0U, rank, 1, S.lanes);
  float reaching = 0;
#pragma unroll
  for (int i = 0; i < S.per_lane(); ++i) {
    if (full_rank(values[i], Team<S>::lane() * S.run + offset_in<S>(i)) >= lowest) ++reaching;
  }
  return butterfly<1, S.lanes>(Plus(), [&](int) { return reaching; }) == static_cast<float>(count) && in_order;
}

/// Short ranks seldom misplace an FP32 winner, and their rounds take a sixth of the instructions. So they go first.
template <Shape S, DType Type>
SB_INLINE void take_in_rounds(const TopKParams& params, const Team<S>& team, const RowReader<S, Type>& x,
                              const Row& row) {
  const auto write = [&](int place, int index) {
    if (place < params.k && team.length() > 0) write_winner<Type>(params, row, place, index);
  };
  team.for_each_span([&](const Span& span) {
    bool right = true;
    find_in_rounds(x(span), params.k, short_rank, [&](int place, int index) {
      if constexpr (!is_16_bit(Type)) {
        const int count = lesser(place - team.lane() + S.lanes, params.k);
        right &= are_winners(x(span), full_rank(x[index], index), count) || team.length() == 0;
      }
      write(place, index);
    });
    if (!is_16_bit(Type) && !warp_uniform(right)) find_in_rounds(x(span), params.k, full_rank, write);
  });
}

/// Lists the elements that reach a threshold. If there is none, or too many reach it, it finds the least rank that
/// wins.
template <Shape S, DType Type>
SB_INLINE void take_from_list(const TopKParams& params, Team<S>& team, const RowReader<S, Type>& x, const Row& row) {
  Ranking<S, Type> ranking(team, x);
  const Peaks peaks = find_peaks(team, x, params.k);
#pragma unroll 1
  for (bool exact = warp_uniform(!peaks.has_threshold);; exact = true) {
    const u64 lowest = exact ? ranking.cut_after(params.k) : 0;
    Shortlist<S, Type> list(team, x);
    if (exact) {
      list.add_from(ranking.value_of_key(key_in(lowest)),
                    [&](float value, int index) { return ranking.rank(value, index) >= lowest; });
    } else {
      list.add_from(peaks.threshold, [](float, int) { return true; });
    }
    if (!list.gather()) continue;
    if (team.block() != 0) return;
    for (int i = team.thread(); i < params.k; i += team.threads())
      write_winner<Type>(params, row, i, index_in(list[i]));
    return;
  }
}

template <TopKConfig C>
__global__ void __launch_bounds__(C.shape.max_threads()) top_k(const __grid_constant__ TopKParams params) {
  Team<C.shape> team(params.batch);
  team.for_each_row([&](const Row& row) {
    RowReader<C.shape, C.x> x(team, params.x.at(row), Padding::minus_infinity);
    x.cache(team);
    if constexpr (C.shape.reach == Reach::lanes) {
      take_in_rounds(params, team, x, row);
    } else {
      take_from_list(params, team, x, row);
    }
  });
}

}  // namespace samebits::ops::rows
