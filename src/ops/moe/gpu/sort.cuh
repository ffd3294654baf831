// A stable counting sort of the pairs by expert, which also copies each token to its pairs' rows.
//
// A block owns a few consecutive tokens. A pair's row is the number of pairs with a lesser expert, plus those with the
// same expert that come before it. Every block works these counts out for itself, so none waits for another. Up to one
// chunk of pairs that is the only launch; beyond it, `moe_count` first tallies each chunk.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/moe/common/config.h"
#include "ops/quantize/gpu/packed_run.cuh"

namespace samebits::ops::moe {

SB_INLINE int thread() { return static_cast<int>(threadIdx.x); }

/// The expert of `pair`, or `skipped` from `end` on.
template <DType Ids>
SB_INLINE int expert_below(const Pairs& pairs, int pair, int end) {
  const int expert = pairs.expert_of(lesser(pair, end - 1), Ids);
  return pair < end ? expert : skipped;
}

/// For each expert, how many pairs lie before some pair, and how many from it on.
struct Tally {
  int before[max_experts];
  int after[max_experts];
};

/// Counts one chunk, on each side of the pair `split`.
template <DType Ids>
SB_INLINE void tally_chunk(const Pairs& pairs, int chunk, int split, Tally& tally) {
  constexpr int steps = chunk_pairs / sort_threads;
  const int first = chunk * chunk_pairs + thread();
  int experts[steps];
#pragma unroll
  for (int i = 0; i < steps; ++i) experts[i] = expert_below<Ids>(pairs, first + i * sort_threads, pairs.count());
  tally.before[thread()] = tally.after[thread()] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < steps; ++i) {
    int* side = first + i * sort_threads < split ? tally.before : tally.after;
    if (experts[i] != skipped) atomicAdd(&side[experts[i]], 1);
  }
  __syncthreads();
}

template <CountConfig C>
__global__ void __launch_bounds__(sort_threads, 1) moe_count(const __grid_constant__ SortParams params) {
  __shared__ Tally tally;
  ptx::pdl_wait_and_launch_dependents();
  const int chunk = static_cast<int>(blockIdx.x);
  tally_chunk<C.ids>(params.pairs, chunk, 0, tally);
  if (thread() < params.pairs.experts) params.counts[chunk * params.pairs.experts + thread()] = tally.after[thread()];
}

/// The sum of `value` over the threads up to and including this one.
SB_INLINE int block_scan(int value) {
  static_assert(sort_threads == 32 * 32);
  __shared__ int of_warp[32];
  const int lane = thread() % 32;
  const int warp = thread() / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0U, value, distance);
    if (lane >= distance) value += lower;
  }
  if (lane == 31) of_warp[warp] = value;
  __syncthreads();
  return value + static_cast<int>(__reduce_add_sync(~0U, lane < warp ? of_warp[lane] : 0));
}

/// The next free row of this thread's expert, once the pairs before `first_pair` have theirs. Writes the offsets too.
template <DType Ids>
SB_INLINE int first_free_row(const SortParams& params, int first_pair) {
  __shared__ Tally tally;
  const Pairs& pairs = params.pairs;
  const int expert = thread();
  const int own_chunk = first_pair / chunk_pairs;
  tally_chunk<Ids>(pairs, own_chunk, first_pair, tally);

  int before = tally.before[expert];
  int after = tally.after[expert];
  if (expert < pairs.experts && pairs.chunks() > 1) {
#pragma unroll 8
    for (int chunk = 0; chunk < pairs.chunks(); ++chunk) {
      const int count = params.counts[chunk * pairs.experts + expert];
      before += chunk < own_chunk ? count : 0;
      after += chunk > own_chunk ? count : 0;
    }
  }
  const int end = block_scan(before + after);
  if (blockIdx.x == 0 && expert < pairs.experts) {
    if (expert == 0) {
      params.offsets[0] = 0;
      params.queues[0] = params.queues[1] = 0;
    }
    params.offsets[expert + 1] = end;
  }
  return end - after;
}

/// The row of this thread's pair, of which the block has `count`. The warps take turns, which keeps the sort stable.
SB_INLINE int take_row(int expert, int count, int free_row) {
  __shared__ int next_row[max_experts];
  next_row[thread()] = free_row;
  const u32 alike = __match_any_sync(~0U, expert);
  const u32 earlier = alike & ((1U << thread() % 32) - 1);
  int row = skipped;
  for (int warp = 0; warp * 32 < count; ++warp) {
    __syncthreads();
    if (warp != thread() / 32) continue;
    if (expert != skipped) row = next_row[expert] + __popc(earlier);
    __syncwarp();
    if (expert != skipped && earlier == 0) next_row[expert] = row + __popc(alike);
  }
  return row;
}

/// Reads each run of the block's tokens once, and writes it to all their rows. A thread always has its next run on
/// the way, and the first arrives while the block sorts.
template <int Bytes>
class Scatter {
 public:
  SB_INLINE Scatter(const RowCopy& copy, int first_token, int tokens)
      : copy_(copy), runs_(ceil_div(copy.columns, length)), first_token_(first_token), tokens_(tokens) {
    fetch(0, thread());
  }

  /// `rows` is `[tokens, top_k]`.
  SB_INLINE void write(const int* rows, int top_k) {
    while (token_ < tokens_) {
      const Run values = next_;
      const int* own_rows = rows + i64{token_} * top_k;
      u8* to = copy_.to + i64{run_} * run_bytes;
      fetch(token_, run_ + sort_threads);
#pragma unroll 2
      for (int slot = 0; slot < top_k; ++slot) {
        const int row = own_rows[slot];
        if (row != skipped) *reinterpret_cast<Run*>(to + row_offset(row, copy_.pitch_bytes)) = values;
      }
    }
  }

 private:
  static constexpr int length = run_bytes / Bytes;
  using Run = quantize::PackedRun<Bytes == 1 ? DType::uint8 : Bytes == 2 ? DType::bf16 : DType::f32, length>;
  static_assert(sizeof(Run) == run_bytes);

  /// `run` may lie past the token's end, in a later one.
  SB_INLINE void fetch(int token, int run) {
    token_ = token + run / runs_;
    run_ = run % runs_;
    if (token_ >= tokens_) return;
    const int column = run_ * length;
    next_.load(copy_.from, (first_token_ + token_) * copy_.row_stride + column * copy_.column_stride,
               copy_.column_stride, lesser(copy_.columns - column, length));
  }

  const RowCopy& copy_;
  int runs_, first_token_, tokens_;
  int token_ = 0, run_ = 0;
  Run next_ = {};
};

template <>
class Scatter<0> {
 public:
  SB_INLINE Scatter(const RowCopy&, int, int) {}
  SB_INLINE void write(const int*, int) {}
};

template <SortConfig C>
__global__ void __launch_bounds__(sort_threads, 1) moe_sort(const __grid_constant__ SortParams params) {
  __shared__ int rows[sort_threads];
  const Pairs& pairs = params.pairs;
  const int first_token = static_cast<int>(blockIdx.x) * params.block_tokens;
  const int tokens = lesser(params.block_tokens, pairs.tokens - first_token);
  const int first_pair = first_token * pairs.top_k;
  const int own_pairs = tokens * pairs.top_k;
  ptx::pdl_wait_and_launch_dependents();

  Scatter<C.data_bytes> data(params.data, first_token, tokens);
  Scatter<C.scale_bytes> scales(params.scales, first_token, tokens);
  const int expert = expert_below<C.ids>(pairs, first_pair + thread(), first_pair + own_pairs);
  const int row = take_row(expert, own_pairs, first_free_row<C.ids>(params, first_pair));
  rows[thread()] = row;
  if (thread() < own_pairs) params.rows[first_pair + thread()] = row;
  __syncthreads();
  data.write(rows, pairs.top_k);
  scales.write(rows, pairs.top_k);
}

}  // namespace samebits::ops::moe
