// The backward kernel of `rms_norm`. A team is one chain of the weight's gradient. It keeps the weight and the chain's
// sums in registers, and takes one row after the other from a ring in shared memory.
#pragma once

#include "ops/rows/common/backward.h"
#include "ops/rows/derivatives.h"
#include "ops/rows/gpu/chains.cuh"
#include "ops/rows/gpu/lane_ring.cuh"

namespace samebits::ops::rows {

/// A thread's place among the teams of its block.
template <Shape S>
class NormTeam {
 public:
  SB_INLINE explicit NormTeam(const NormTeams& teams)
      : threads_(S.reach == Reach::lanes ? S.lanes : teams.threads), index_(threadIdx.x / threads_) {}

  [[nodiscard]] SB_INLINE u32 index() const { return index_; }
  [[nodiscard]] SB_INLINE int piece() const { return static_cast<int>(threads_) * S.per_lane(); }

  /// The lane's first element in a piece.
  [[nodiscard]] SB_INLINE int first() const {
    const u32 thread = threadIdx.x - index_ * threads_;
    return static_cast<int>(thread / S.lanes * S.span() + thread % S.lanes * S.run);
  }

  /// Joins the lanes' sums as a balanced tree. The whole block takes part, and alternates between two tables.
  SB_INLINE NormSums join(const NormSums& of_lane) {
    const NormSums own = across_lanes<S.lanes>(of_lane);
    if constexpr (S.reach == Reach::lanes) return own;
    constexpr u32 most = norm_threads / 32;
    __shared__ float2 tables[2][most];
    table_ ^= 1;
    if (threadIdx.x % 32 == 0) tables[table_][threadIdx.x / 32] = {own.squares, own.products};
    __syncthreads();
    const u32 warp = threadIdx.x % most;
    const float2 sums = warp < threads_ / 32 ? tables[table_][index_ * (threads_ / 32) + warp] : float2{};
    return across_lanes<most>({sums.x, sums.y});
  }

 private:
  u32 threads_;
  u32 index_;
  int table_ = 0;
};

/// One lane's work on one chain.
template <NormBackwardConfig C>
class NormChain {
 public:
  static constexpr Shape S = C.shape;
  using Floats = Fragment<S, DType::f32>;

  SB_INLINE NormChain(const NormBackwardParams& params, NormTeam<S>& team, u32 part)
      : params_(params), team_(team), part_(part), fetched_row_(part * params.teams.in_block + team.index()) {
#pragma unroll 1
    for (int stage = 0; stage < C.stages(); ++stage) fetch_next();
  }

  /// Returns the chain's sums.
  SB_INLINE Floats run() {
    const int first = team_.first();
    const Floats weight = weights(first);
    Floats sums = Floats::of([](int) { return 0.0F; });
    for_each_row([&](u32 row) {
      const Share share = next_share();
      const NormSums own = sums_of(share, weight);
      const NormGradient gradient = gradient_of(team_.join(own));
      fetch_next();
      if (row < rows()) finish(share, weight, gradient, row, first, sums);
    });
    return sums;
  }

  /// A row that the team can't hold is fetched a second time, from L2, and the chain's sums lie in the block's part.
  SB_INLINE void run_in_pieces(float* part_sums) {
    for_each_row([&](u32 row) {
      NormSums total;
#pragma unroll 1
      for (int piece = 0; piece < length(); piece += team_.piece()) {
        const Floats weight = weights(piece + team_.first());
        const NormSums sums = team_.join(sums_of(next_share(), weight));
        total = {total.squares + sums.squares, total.products + sums.products};
        fetch_next();
      }
      const NormGradient gradient = gradient_of(total);
#pragma unroll 1
      for (int piece = 0; piece < length(); piece += team_.piece()) {
        const int first = piece + team_.first();
        Floats sums = load<DType::f32>(part_sums, first, C.sums_weight && row != part_ ? length() - first : 0);
        const Floats weight = weights(first);
        finish(next_share(), weight, gradient, row, first, sums);
        fetch_next();
        if constexpr (C.sums_weight) store<DType::f32>(part_sums, first, [&](int i) { return sums[i]; });
      }
    });
  }

 private:
  /// The lane's elements of a piece.
  struct Share {
    Fragment<S, C.x> x;
    Floats grad;   // times the gate
    Floats slope;  // the gradient times the gate's derivative
    Fragment<S, C.grad_residual> grad_residual;
  };

  [[nodiscard]] SB_INLINE u32 rows() const { return params_.batch.rows; }
  [[nodiscard]] SB_INLINE int length() const { return params_.batch.length; }
  [[nodiscard]] SB_INLINE u32 chains() const { return params_.parts * params_.teams.in_block; }

  /// A block's teams take the same number of steps, so the last row may lie past the end.
  template <class Work>
  SB_INLINE void for_each_row(const Work& work) const {
#pragma unroll 1
    for (u32 first = part_ * params_.teams.in_block; first < rows(); first += chains()) work(first + team_.index());
  }

  /// Most batches have one axis, which saves two divisions and most multiplications.
  template <class Work>
  SB_INLINE void with_row(u32 index, const Work& work) const {
    const auto row = static_cast<int>(index);
    params_.batch.extents[0].value() == params_.batch.rows ? work(Row{{row, 0, 0}}) : work(params_.batch[row]);
  }

  template <DType Type>
  SB_INLINE void fetch(int offset, const void* row, int first, int left) const {
#pragma unroll
    for (int j = 0; j < S.held; ++j) {
      const u8* from = static_cast<const u8*>(row) + (i64{first} + i64{j} * S.step()) * size_of(Type);
      ring_.template fetch<Type, S.run, C.aligned>(offset + j * 32 * S.run * size_of(Type), from, left - j * S.step());
    }
  }

  SB_INLINE void fetch_next() {
    const int first = fetched_piece_ + team_.first();
    const int left = fetched_row_ < rows() ? length() - first : 0;
    with_row(lesser(fetched_row_, rows() - 1), [&](const Row& row) {
      fetch<C.x>(0, params_.x.at(row), first, left);
      fetch<C.grad>(C.grad_offset(), params_.grad.at(row), first, left);
      if constexpr (C.has_gate) fetch<C.gate>(C.gate_offset(), params_.gate.at(row), first, left);
      if constexpr (C.has_residual) {
        fetch<C.grad_residual>(C.residual_offset(), params_.grad_residual.at(row), first, left);
      }
    });
    ring_.commit();
    if constexpr (C.in_pieces) {
      fetched_piece_ += team_.piece();
      if (fetched_piece_ < length()) return;
      fetched_piece_ = 0;
      fetches_again_ = !fetches_again_;
      if (fetches_again_) return;
    }
    fetched_row_ += chains();
  }

  template <DType Type>
  [[nodiscard]] SB_INLINE Fragment<S, Type> read(int offset) const {
    Fragment<S, Type> values;
    values.load(ring_.place(offset), threadIdx.x % 32 * S.run, 32 * S.per_lane(), Padding::zero, 32 * S.run);
    return values;
  }

  [[nodiscard]] SB_INLINE Share next_share() const {
    ring_.wait();
    Share share;
    share.x = read<C.x>(0);
    const auto grad = read<C.grad>(C.grad_offset());
    if constexpr (C.has_gate) {
      const auto gate = read<C.gate>(C.gate_offset());
      share.grad = Floats::of([&](int i) { return grad[i] * NormGate(gate[i]).value; });
      share.slope = Floats::of([&](int i) { return grad[i] * NormGate(gate[i]).derivative; });
    } else {
      share.grad = Floats::of([&](int i) { return grad[i]; });
    }
    if constexpr (C.has_residual) share.grad_residual = read<C.grad_residual>(C.residual_offset());
    return share;
  }

  template <DType Type>
  static SB_INLINE Floats load(const void* row, int first, int left) {
    Fragment<S, Type> values;
    if constexpr (C.aligned) values.load(row, first, left);
    return Floats::of([&](int i) {
      if constexpr (C.aligned) return values[i];
      return offset_in<S>(i) < left ? load_element<Type>(row, first + offset_in<S>(i)) : 0;
    });
  }

  template <DType Type, class Value>
  SB_INLINE void store(void* row, int first, const Value& value) const {
    if constexpr (C.aligned) {
      Fragment<S, Type>::of(value).store(row, first, length() - first);
    } else {
#pragma unroll
      for (int i = 0; i < S.per_lane(); ++i) {
        if (first + offset_in<S>(i) < length()) store_element<Type>(row, first + offset_in<S>(i), value(i));
      }
    }
  }

  [[nodiscard]] SB_INLINE Floats weights(int first) const {
    if constexpr (!C.has_weight) return Floats::of([](int) { return 1.0F; });
    const Floats weight = load<C.weight>(params_.weight.data, first, length() - first);
    return Floats::of([&](int i) { return weight[i] + params_.weight_offset; });
  }

  static SB_INLINE NormSums sums_of(const Share& share, const Floats& weight) {
    NormSums sums;
#pragma unroll
    for (int i = 0; i < S.per_lane(); ++i) sums.add(share.x[i], share.grad[i], weight[i]);
    return sums;
  }

  [[nodiscard]] SB_INLINE NormGradient gradient_of(const NormSums& sums) const {
    return NormGradient(sums, params_.inverse_length, params_.eps);
  }

  /// Writes the gradients of x and the gate, and continues the chain.
  SB_INLINE void finish(const Share& share, const Floats& weight, const NormGradient& gradient, u32 index, int first,
                        Floats& sums) const {
    void* out = nullptr;
    void* grad_gate = nullptr;
    with_row(index, [&](const Row& row) {
      out = params_.out.at(row);
      grad_gate = params_.grad_gate.at(row);
    });
    store<C.out>(out, first, [&](int i) {
      const float value = gradient.of_x(share.x[i], share.grad[i], weight[i]);
      return C.has_residual ? value + share.grad_residual[i] : value;
    });
    if constexpr (C.has_gate) {
      store<C.gate>(grad_gate, first, [&](int i) { return gradient.of_gate(share.x[i], share.slope[i], weight[i]); });
    }
    sums = Floats::of([&](int i) { return gradient.add_to_weight(sums[i], share.x[i], share.grad[i]); });
  }

  const NormBackwardParams& params_;
  NormTeam<S>& team_;
  u32 part_;
  LaneRing<C.stage_bytes(), C.stages()> ring_;
  u32 fetched_row_;
  int fetched_piece_ = 0;
  bool fetches_again_ = false;
};

template <NormBackwardConfig C>
__global__ void __launch_bounds__(norm_threads) rms_norm_backward(const __grid_constant__ NormBackwardParams params) {
  NormTeam<C.shape> team(params.teams);
  ptx::pdl_wait_and_launch_dependents();
  for (u32 part = blockIdx.x; part < static_cast<u32>(params.parts); part += gridDim.x) {
    float* part_sums = params.part_sums + i64{part} * params.batch.length;
    NormChain<C> chain(params, team, part);
    if constexpr (C.in_pieces) {
      chain.run_in_pieces(part_sums);
      ptx::cp_async_wait_all();
    } else {
      const auto sums = chain.run();
      ptx::cp_async_wait_all();  // the fetches past the end write zeros
      if constexpr (C.sums_weight) {
        __syncthreads();  // the sums take the ring's place
        sums.store(shared_at<float>(0) + i64{team.index()} * team.piece(), team.first(), C.shape.span());
        join_chains(shared_at<float>(0), params.teams.in_block, team.piece(), part_sums, params.batch.length);
      }
    }
  }
}

}  // namespace samebits::ops::rows
