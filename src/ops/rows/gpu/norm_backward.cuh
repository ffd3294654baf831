// The backward kernel of `rms_norm`. A team is one chain of the weight's gradient, whose sums stay in its registers
// while it takes one row after the other. There are then too few threads to hide the latency of memory, so each has L2
// fetch its share of a later row.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/rows/common/backward.h"
#include "ops/rows/derivatives.h"
#include "ops/rows/gpu/chains.cuh"
#include "ops/rows/gpu/team.cuh"

namespace samebits::ops::rows {

/// One lane's share of a piece of a row.
template <NormBackwardConfig C>
class NormShare {
 public:
  static constexpr Shape S = C.shape;
  using Chain = Fragment<S, DType::f32>;

  /// All loads are in flight before the first is used.
  SB_INLINE NormShare(const NormBackwardParams& params, const Row& row, int first, int left)
      : params_(params), row_(row), first_(first), left_(left) {
    x_.load(params.x.at(row), first, left);
    grad_.load(params.grad.at(row), first, left);
    if constexpr (C.has_gate) gate_.load(params.gate.at(row), first, left);
    if constexpr (C.has_residual) grad_residual_.load(params.grad_residual.at(row), first, left);
    if constexpr (C.has_weight) weight_.load(params.weight.data, first, left);
  }

  [[nodiscard]] SB_INLINE NormSums span_sums() const {
    const auto itself = [](float term) { return term; };
    return {span_sum(x_, [](float x) { return x * x; }),
            span_sum(Chain::of([&](int i) { return x_[i] * weighted(i); }), itself)};
  }

  /// Writes the gradients of `x` and the gate, and continues the chain.
  SB_INLINE void finish(const NormGradient& gradient, Chain& chain) const {
    Fragment<S, C.out>::of([&](int i) {
      const float value = gradient.of_x(x_[i], weighted(i));
      return C.has_residual ? value + grad_residual_[i] : value;
    }).store(params_.out.at(row_), first_, left_);
    if constexpr (C.sums_weight) {
      chain =
          Chain::of([&](int i) { return left_ > 0 ? gradient.add_to_weight(chain[i], x_[i], passed(i)) : chain[i]; });
    }
    if constexpr (C.has_gate) {
      Fragment<S, C.gate>::of([&](int i) {
        return gradient.of_gate(x_[i], grad_[i], weight(i), gate_[i]);
      }).store(params_.grad_gate.at(row_), first_, left_);
    }
  }

 private:
  [[nodiscard]] SB_INLINE float weight(int i) const { return C.has_weight ? weight_[i] + params_.weight_offset : 1; }
  [[nodiscard]] SB_INLINE float passed(int i) const { return C.has_gate ? gated(grad_[i], gate_[i]) : grad_[i]; }
  [[nodiscard]] SB_INLINE float weighted(int i) const { return passed(i) * weight(i); }

  const NormBackwardParams& params_;
  Row row_;
  int first_;
  int left_;
  Fragment<S, C.x> x_;
  Fragment<S, C.grad> grad_;
  Fragment<S, C.weight> weight_;
  Fragment<S, C.gate> gate_;
  Fragment<S, C.grad_residual> grad_residual_;
};

/// A thread's place among the teams of its block.
template <Shape S>
class NormTeam {
 public:
  SB_INLINE explicit NormTeam(const NormTeams& teams) : threads_(S.reach == Reach::lanes ? S.lanes : teams.threads) {}

  [[nodiscard]] SB_INLINE int index() const { return static_cast<int>(threadIdx.x / threads_); }
  [[nodiscard]] SB_INLINE int thread() const { return static_cast<int>(threadIdx.x % threads_); }
  [[nodiscard]] SB_INLINE int width() const { return static_cast<int>(threads_) * S.per_lane(); }
  [[nodiscard]] SB_INLINE int first() const { return thread() / S.lanes * S.span() + thread() % S.lanes * S.run; }

  /// Continues the trees over the team's spans. The whole block takes part, and alternates between two tables.
  SB_INLINE NormSums join(const NormSums& own) {
    if constexpr (S.reach == Reach::lanes) return own;
    constexpr u32 most = norm_threads / 32;
    __shared__ float2 tables[2][most];
    table_ ^= 1;
    if (threadIdx.x % 32 == 0) tables[table_][threadIdx.x / 32] = {own.squares, own.products};
    __syncthreads();
    const u32 span = threadIdx.x % most;
    const float2 sums = span < threads_ / 32 ? tables[table_][index() * (threads_ / 32) + span] : float2{};
    return {butterfly<1, most>(Plus(), [&](int) { return sums.x; }),
            butterfly<1, most>(Plus(), [&](int) { return sums.y; })};
  }

 private:
  u32 threads_;
  int table_ = 0;
};

template <NormBackwardConfig C>
SB_INLINE void prefetch_share(const NormBackwardParams& params, u32 index, int first) {
  if (index >= static_cast<u32>(params.batch.rows) || first >= params.batch.length) return;
  const Row row = params.batch[static_cast<int>(index)];
  const auto fetch = [&](const Tensor& tensor, int size) {
    ptx::prefetch_to_l2(static_cast<const u8*>(tensor.at(row)) + i64{first} * size);
  };
  fetch(params.x, size_of(C.x));
  fetch(params.grad, size_of(C.grad));
  if constexpr (C.has_gate) fetch(params.gate, size_of(C.gate));
  if constexpr (C.has_residual) fetch(params.grad_residual, size_of(C.grad_residual));
}

/// A row that the team can't hold is read a second time, from L2, and its chain lies in the block's part.
template <NormBackwardConfig C>
SB_INLINE void differentiate_in_pieces(const NormBackwardParams& params, NormTeam<C.shape>& team, const Row& row,
                                       float* part, bool starts_chain) {
  const int length = params.batch.length;
  NormSums total;
#pragma unroll 1
  for (int piece = 0; piece < length; piece += team.width()) {
    const int first = piece + team.first();
    const NormSums sums = team.join(NormShare<C>(params, row, first, length - first).span_sums());
    total = {total.squares + sums.squares, total.products + sums.products};
  }
  const NormGradient gradient(total, length, params.eps);
#pragma unroll 1
  for (int first = team.first(); first < length; first += team.width()) {
    typename NormShare<C>::Chain chain;
    chain.load(part, first, C.sums_weight && !starts_chain ? length - first : 0);
    NormShare<C>(params, row, first, length - first).finish(gradient, chain);
    if constexpr (C.sums_weight) chain.store(part, first, length - first);
  }
}

template <NormBackwardConfig C>
__global__ void __launch_bounds__(norm_threads) rms_norm_backward(const __grid_constant__ NormBackwardParams params) {
  NormTeam<C.shape> team(params.teams);
  const auto rows = static_cast<u32>(params.batch.rows);
  const int length = params.batch.length;
  const u32 teams = params.teams.in_block;
  ptx::pdl_wait_and_launch_dependents();

  for (u32 part = blockIdx.x; part < static_cast<u32>(params.parts); part += gridDim.x) {
    float* part_sums = params.part_sums + i64{part} * length;
    auto chain = NormShare<C>::Chain::of([](int) { return 0.0F; });
#pragma unroll 1
    for (u32 first_row = part * teams; first_row < rows; first_row += params.parts * teams) {
      const u32 index = first_row + team.index();
      const Row row = params.batch[static_cast<int>(lesser(index, rows - 1))];
      if constexpr (C.in_pieces) {
        differentiate_in_pieces<C>(params, team, row, part_sums, first_row == part);
      } else {
        const NormShare<C> share(params, row, team.first(), index < rows ? length - team.first() : 0);
        if (C.sums_weight && params.rows_ahead > 0) {
          prefetch_share<C>(params, index + params.rows_ahead, team.thread() * C.shape.per_lane());
        }
        share.finish(NormGradient(team.join(share.span_sums()), length, params.eps), chain);
      }
    }
    if constexpr (C.sums_weight && !C.in_pieces) {
      chain.store(shared_at<float>(0) + team.index() * team.width(), team.first(), C.shape.span());
      join_chains(shared_at<float>(0), params.teams.in_block, team.width(), part_sums, length);
    }
  }
}

}  // namespace samebits::ops::rows
