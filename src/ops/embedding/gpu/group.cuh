// Groups the tokens by id, with a stable counting sort in one launch.
//
// A block owns a range of ids, and reads all tokens twice. It counts those with lower ids too, which tells it where its
// own groups start, so no block waits for another. Each warp has a consecutive share of the tokens.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/embedding/common/config.h"

namespace samebits::ops::embedding {

class RangeSort {
 public:
  static constexpr int ids = GroupConfig::threads;
  static constexpr int warps = ids / 32;

  struct Tables {
    int next[warps][ids];  // first a warp's count of an id, and then the place of its next token with that id
    Group groups[ids];
    int in_warp[warps];  // the tokens of a warp's 32 ids
    int below[warps];    // the tokens in a warp's share whose ids lie below the range
  };

  SB_INLINE RangeSort(const Params& params, Tables& tables, u32 first_id)
      : params_(params), tables_(tables), first_id_(first_id) {
    const auto tokens = static_cast<u32>(params.problem.batch.rows);
    const u32 share = ceil_div<u32>(tokens, warps);
    begin_ = warp() * share;
    end_ = lesser(begin_ + share, tokens);
  }

  SB_INLINE void count() const {
    for (int id = lane(); id < ids; id += 32) tables_.next[warp()][id] = 0;
    __syncwarp();
    u32 below = 0;
#pragma unroll 4
    for (u32 token = begin_ + lane(); token < end_; token += 32) {
      const u32 id = id_of(token);
      below += id < first_id_ ? 1 : 0;
      if (id - first_id_ < ids) atomicAdd(&tables_.next[warp()][id - first_id_], 1);
    }
    below = __reduce_add_sync(~0U, below);
    if (lane() == 0) tables_.below[warp()] = static_cast<int>(below);
  }

  /// Each thread has an id.
  SB_INLINE void lay_out_groups() const {
    int count = 0;
    for (const auto& of_warp : tables_.next) count += of_warp[threadIdx.x];
    int through = count;
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(~0U, through, step);
      if (lane() >= step) through += earlier;
    }
    if (lane() == 31) tables_.in_warp[warp()] = through;
    __syncthreads();

    int place = through - count;
    for (int w = 0; w < warps; ++w) place += tables_.below[w] + (w < warp() ? tables_.in_warp[w] : 0);
    tables_.groups[threadIdx.x] = {place, count};
    for (auto& of_warp : tables_.next) {
      const int own = of_warp[threadIdx.x];
      of_warp[threadIdx.x] = place;
      place += own;
    }
    const u32 id = first_id_ + threadIdx.x;
    if (id < static_cast<u32>(params_.problem.table_rows)) params_.is_used[id] = count > 0;
  }

  /// Lanes with one id take their places in the order of their tokens.
  SB_INLINE void place_tokens() const {
    for (u32 first = begin_; first < end_; first += 32) {
      const u32 token = first + lane();
      const u32 id = token < end_ ? id_of(token) : no_gradient;
      if (token < end_ && id == no_gradient && first_id_ == 0) params_.led_by[token] = {};
      const u32 own = lesser<u32>(id - first_id_, ids);
      if (__all_sync(~0U, own == ids) != 0) continue;
      const u32 peers = __match_any_sync(~0U, own);
      const int place = own < ids ? tables_.next[warp()][own] + __popc(peers & ((1U << lane()) - 1)) : 0;
      __syncwarp();
      if (own < ids) {
        const Group group = tables_.groups[own];
        params_.sorted[place] = static_cast<int>(token);
        params_.led_by[token] = place == group.start ? group : Group{};
        if (peers >> lane() == 1) tables_.next[warp()][own] = place + 1;
      }
      __syncwarp();
    }
  }

 private:
  static constexpr u32 no_gradient = ~0U;  // it is above every range

  static SB_INLINE int warp() { return static_cast<int>(threadIdx.x / 32); }
  static SB_INLINE int lane() { return static_cast<int>(threadIdx.x % 32); }

  [[nodiscard]] SB_INLINE u32 id_of(u32 token) const {
    const i64 id = params_.problem.id_of(static_cast<int>(token));
    return params_.problem.has_gradient(id) ? static_cast<u32>(id) : no_gradient;
  }

  const Params& params_;
  Tables& tables_;
  u32 first_id_;
  u32 begin_;
  u32 end_;
};

template <GroupConfig C>
__global__ void __launch_bounds__(C.threads) group_tokens(const __grid_constant__ Params params) {
  __shared__ RangeSort::Tables tables;
  ptx::pdl_wait_and_launch_dependents();
  const auto table_rows = static_cast<u32>(params.problem.table_rows);
  for (u32 first_id = blockIdx.x * RangeSort::ids; first_id < table_rows; first_id += gridDim.x * RangeSort::ids) {
    const RangeSort sort(params, tables, first_id);
    sort.count();
    __syncthreads();
    sort.lay_out_groups();
    __syncthreads();
    sort.place_tokens();
  }
}

}  // namespace samebits::ops::embedding
