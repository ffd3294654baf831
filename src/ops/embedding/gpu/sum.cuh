// The kernel that writes the table's gradient, once the tokens are grouped. A warp sums one span of one group. Later
// warps zero the rows of the unused ids, which is most of the work, and so hides the longest group.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/embedding/gpu/look_up.cuh"

namespace samebits::ops::embedding {

/// Adds the rows that the first `count` lanes point to. The additions are in order, but several loads are in flight.
template <SumConfig C>
SB_INLINE void add_rows(rows::Fragment<C.shape, DType::f32>& sums, const void* row, int count, const Place& place) {
  constexpr int in_flight = 8;
#pragma unroll 1
  for (int done = 0; done < lesser(count, 32); done += in_flight) {
    rows::Fragment<C.shape, C.grad> terms[in_flight];
#pragma unroll
    for (int j = 0; j < in_flight; ++j) {
      const auto* from = reinterpret_cast<const void*>(__shfl_sync(~0U, reinterpret_cast<u64>(row), done + j));
      __builtin_assume(__isGlobal(from));
      terms[j].load(from, place.first, done + j < count ? place.left : 0);
    }
#pragma unroll
    for (const auto& term : terms) sums = sums.of([&](int i) { return sums[i] + term[i]; });
  }
}

template <SumConfig C>
SB_INLINE void sum_group(const Params& params, const Place& place) {
  constexpr rows::Shape S = C.shape;
  const Problem& problem = params.problem;
  const Group group = params.led_by[place.token];
  const i64 id = problem.id_of(place.token);
  if (group.count == 0) return;

  // Each lane finds one of the group's next 32 rows, and has L2 fetch the warp's span of it.
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const auto look_ahead = [&](int done) -> const void* {
    if (lane >= group.count - done) return problem.rows.data;
    const auto* row = static_cast<const u8*>(problem.rows.at(problem.batch[params.sorted[group.start + done + lane]]));
    const int start = place.first - lane * S.run;
#pragma unroll
    for (int i = 0; i < C.shape.span(); i += 64 / size_of(C.grad)) {
      if (start + i < problem.batch.length) ptx::prefetch_to_l2(row + i64{start + i} * size_of(C.grad));
    }
    return row;
  };
  rows::Fragment<S, C.grad> leader;
  leader.load(problem.rows.at(problem.batch[place.token]), place.first, place.left);
  const void* next = look_ahead(1);
  auto sums = rows::Fragment<S, DType::f32>::of([&](int i) { return 0.0F + leader[i]; });
#pragma unroll 1
  for (int done = 1; done < group.count; done += 32) {
    const void* row = next;
    next = look_ahead(done + 32);
    add_rows<C>(sums, row, group.count - done, place);
  }
  rows::Fragment<S, C.table>::of([&](int i) { return sums[i]; }).store(problem.table_row(id), place.first, place.left);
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
