// The kernel that writes the table's gradient, once the tokens are grouped. A warp sums one span of one group. Later
// warps zero the rows of the unused ids, which is most of the work, and so hides the longest group.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/embedding/gpu/look_up.cuh"

namespace samebits::ops::embedding {

/// A group with this many tokens is *long*.
inline constexpr int long_group = 32;

/// Where a token's row lies in the gradient, in bytes.
SB_INLINE i64 offset_of(const Problem& problem, int token) {
  return static_cast<const u8*>(problem.rows.at(problem.row_of(token))) - static_cast<const u8*>(problem.rows.data);
}

SB_INLINE const u8* row_at(const Problem& problem, i64 offset) {
  return static_cast<const u8*>(problem.rows.data) + offset;
}

/// The group's token of that rank, or its last.
SB_INLINE int token_in(const Params& params, const Membership& group, int rank) {
  return params.sorted[group.start + lesser(rank, group.count - 1)];
}

/// The warp of a short group's first token sums the whole span.
template <SumConfig C>
SB_INLINE void sum_short_group(const Params& params, const Membership& group, const Place& place) {
  using Sums = rows::Fragment<C.shape, DType::f32>;
  const Problem& problem = params.problem;
  rows::Fragment<C.shape, C.grad> next;
  next.load(problem.rows.at(problem.row_of(place.token)), place.first, place.left);
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const i64 row = group.count > 1 ? offset_of(problem, token_in(params, group, lane)) : 0;
  Sums sums = Sums::of([](int) { return 0.0F; });
#pragma unroll 1
  for (int rank = 1; rank <= group.count; ++rank) {
    const auto term = next;
    if (rank < group.count) next.load(row_at(problem, __shfl_sync(~0U, row, rank)), place.first, place.left);
    sums = Sums::of([&](int i) { return sums[i] + term[i]; });
  }
  rows::Fragment<C.shape, C.table>::of([&](int i) {
    return sums[i];
  }).store(problem.table_row(group.id), place.first, place.left);
}

/// Only its columns can share out a long chain of additions. So the warps of its first tokens take 32 columns each, and
/// then have registers for 32 rows at a time. Meanwhile L2 fetches the next 32, and the lanes look up those after them.
template <SumConfig C>
SB_INLINE void sum_long_group(const Params& params, const Membership& group, int first_column) {
  const Problem& problem = params.problem;
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int column = lesser(first_column + lane, problem.batch.length - 1);
  i64 row = offset_of(problem, token_in(params, group, lane));
  i64 next = offset_of(problem, token_in(params, group, 32 + lane));
  float sum = 0;
#pragma unroll 1
  for (int done = 0; done < group.count; done += 32) {
    const int later = token_in(params, group, done + 64 + lane);
    ptx::prefetch_to_l2(row_at(problem, next) + i64{first_column} * size_of(C.grad));
    float terms[32];
#pragma unroll
    for (int j = 0; j < 32; ++j)
      terms[j] = rows::load_element<C.grad>(row_at(problem, __shfl_sync(~0U, row, j)), column);
#pragma unroll
    for (int j = 0; j < 32; ++j) sum += done + j < group.count ? terms[j] : 0;
    row = next;
    next = offset_of(problem, later);
  }
  if (column == first_column + lane) rows::store_element<C.table>(problem.table_row(group.id), column, sum);
}

template <SumConfig C>
SB_INLINE void sum_group(const Params& params, const Place& place) {
  constexpr rows::Shape S = C.shape;
  static_assert(S.per_lane() <= long_group);
  const Membership group = params.memberships[place.token];
  if (group.count >= long_group) {
    const int first_column =
        place.first - static_cast<int>(threadIdx.x % 32) * S.run + 32 * lesser(group.rank, S.per_lane());
    if (group.rank < S.per_lane() && first_column < params.problem.batch.length)
      sum_long_group<C>(params, group, first_column);
  } else if (group.count > 0 && group.rank == 0) {
    sum_short_group<C>(params, group, place);
  }
}

template <SumConfig C>
SB_INLINE void zero_if_unused(const Params& params, u32 id) {
  constexpr rows::Shape S = C.shape;
  if (params.is_used[id]) return;
  const int length = params.problem.batch.length;
  const auto zeros = rows::Fragment<S, C.table>::of([](int) { return 0.0F; });
  for (auto first = static_cast<int>(threadIdx.x % 32 * S.run); first < length; first += S.span()) {
    zeros.store(params.problem.table_row(id), first, length - first);
  }
}

template <SumConfig C>
__global__ void __launch_bounds__(C.shape.max_threads(), 7) embedding_backward(const __grid_constant__ Params params) {
  const u32 spans = params.items - params.problem.table_rows;
  for_each_item<C.shape>(params, [&](u32 item) {
    item < spans ? sum_group<C>(params, place_of<C.shape>(params, item)) : zero_if_unused<C>(params, item - spans);
  });
}

}  // namespace samebits::ops::embedding
