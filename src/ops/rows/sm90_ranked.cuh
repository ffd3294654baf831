// The kernels that choose among a row's elements by rank.
#pragma once

#include "ops/rows/ranking.cuh"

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

/// A router's few winners, one a round. Less the last winner, the ranks below it wrap around to the top, in order.
template <Shape S, DType Type>
SB_INLINE void take_in_rounds(const TopKParams& params, const Team<S>& team, const Source<S, Type>& x, const Row& row) {
  constexpr u32 index_mask = 1023;
  static_assert(S.span() <= index_mask + 1);
  const auto rank = [](float value, int index) {
    if constexpr (is_16_bit(Type)) {  // the key's low bits say nothing, so one word has room for both
      return (key_of(value) | index_mask) ^ index;
    } else {
      return rank_of(key_of(value), index);
    }
  };
  using Rank = decltype(rank(0, 0));
  Rank ranks[S.per_lane()];
  team.for_each_span([&](const Span& span) {
#pragma unroll
    for (int i = 0; i < S.per_lane(); ++i) ranks[i] = rank(x(span)[i], span.first + S.offset(i));
  });

  Rank last = 0;
  for (int first = 0; first < params.k; first += S.lanes) {
    Rank mine = 0;
#pragma unroll 1
    for (int round = 0; round < lesser<int>(S.lanes, params.k - first); ++round) {
      Rank best = 0;
#pragma unroll
      for (const Rank candidate : ranks) best = greater<Rank>(best, candidate - last);
      last += highest_across<S.lanes>(best);
      if (round == team.lane()) mine = last;
    }
    if (first + team.lane() < params.k && team.length() > 0) {
      write_winner<Type>(params, row, first + team.lane(), static_cast<int>(~mine & index_mask));
    }
  }
}

/// A bitonic sort by a block, highest first. Every comparison runs one way, so it needs no padding to a power of two.
SB_INLINE void sort_ranks(u64* ranks, int count) {
  for (int size = 2; size < 2 * count; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = static_cast<int>(threadIdx.x);; pair += static_cast<int>(blockDim.x)) {
        const int low = 2 * pair - (pair & (distance - 1));
        const int high = low ^ (2 * distance == size ? size - 1 : distance);
        if (low >= count) break;
        if (high >= count) continue;
        const u64 a = ranks[low];
        const u64 b = ranks[high];
        ranks[low] = greater(a, b);
        ranks[high] = lesser(a, b);
      }
    }
  }
  __syncthreads();
}

/// Finds the least rank that wins. Each block lists its winners, and the first gathers and sorts them.
template <Shape S, DType Type>
SB_INLINE void take_by_cut(const TopKParams& params, Team<S>& team, const Source<S, Type>& x, const Row& row) {
  Ranking<S, Type> ranking(team, x);
  const u64 lowest = ranking.cut(0, [](float) { return 1U; }, [&](u64) { return static_cast<u64>(params.k) - 1; });

  auto* winners = shared_at<u64>(team.shared().winners());
  auto* listed = team.template next_table<int>();
  if (team.thread() == 0) *listed = 0;
  __syncthreads();
  team.for_each_span([&](const Span& span) {
    ranking.for_each_from(key_in(lowest), span, [&](float value, int index) {
      if (const u64 rank = ranking.rank(value, index); rank >= lowest) winners[atomicAdd(listed, 1)] = rank;
    });
  });
  team.share();
  if (team.block() != 0) return;

  int ends[max_cluster] = {};
#pragma unroll
  for (int block = 0; block < max_cluster; ++block) {
    ends[block] = ends[greater(block - 1, 0)] + (block < team.blocks() ? team.read(listed, block) : 0);
  }
  for (int i = ends[0] + team.thread(); i < params.k; i += team.threads()) {
    int owner = 0;
    int start = 0;
#pragma unroll
    for (const int end : ends) {
      if (i < end) continue;
      ++owner;
      start = end;
    }
    winners[i] = team.read(winners + i - start, owner);
  }
  sort_ranks(winners, params.k);
  for (int i = team.thread(); i < params.k; i += team.threads())
    write_winner<Type>(params, row, i, index_in(winners[i]));
}

template <TopKConfig C>
__global__ void __launch_bounds__(C.shape.max_threads()) top_k(const __grid_constant__ TopKParams params) {
  Team<C.shape> team(params.batch);
  team.for_each_row([&](const Row& row) {
    Source<C.shape, C.x> x(team, params.x.at(row), Padding::minus_infinity);
    x.stash(team);
    if constexpr (C.shape.reach == Reach::lanes) {
      take_in_rounds(params, team, x, row);
    } else {
      take_by_cut(params, team, x, row);
    }
  });
}

/// Each filter raises the least rank that is kept.
template <Shape S, DType Type>
SB_INLINE int draw_token(Ranking<S, Type>& ranking, const Draw& draw, const Softmax& softmax, int length) {
  u64 lowest = 0;
  if (for_all(draw.top_k < length)) {
    lowest = ranking.cut(lowest, [](float) { return 1U; }, [&](u64) { return static_cast<u64>(draw.top_k) - 1; });
  }
  if (for_all(draw.top_p < 1)) {
    lowest = ranking.cut(
        lowest, [&](float value) { return mass_of(softmax.weight(value)); },
        [&](u64 total) { return draw.last_point(total); });
  }
  const auto kept_mass = [&](float value, int index) {
    return draw.mass_after_min_p(ranking.rank(value, index) >= lowest ? softmax.weight(value) : 0);
  };
  return ranking.locate(key_in(lowest), kept_mass, [&](u64 total) { return draw.point(total); });
}

template <SampleConfig C>
__global__ void __launch_bounds__(C.shape.max_threads()) sample(const __grid_constant__ SampleParams params) {
  Team<C.shape> team(params.batch);
  team.for_each_row([&](const Row& row) {
    Source<C.shape, C.x> x(team, params.x.at(row), Padding::minus_infinity);
    const Draw draw(params, row);
    x.stash(team);
    const float largest = team.largest(x);
    const Softmax softmax(largest, draw.temperature);

    int token = -1;
    float logprob = not_a_number();
    if (for_all(softmax.is_defined() && draw.is_in_range())) {
      Ranking<C.shape, C.x> ranking(team, x);
      token = for_all(draw.temperature == 0) ? ranking.nth_with_key(ranking.key(largest), 0)
                                             : draw_token(ranking, draw, softmax, team.length());
      if (params.logprobs.present) {
        const float logit = x[token];
        const float sum = team.sum(x, [&](float value) { return softmax.weight(value); });
        logprob = softmax.log_probability(logit, elementary::log(sum));
      }
    }
    if (!team.leads()) return;
    params.tokens.set_index(row, 0, token);
    if (params.logprobs.present) *static_cast<float*>(params.logprobs.at(row)) = logprob;
  });
}

}  // namespace samebits::ops::rows
