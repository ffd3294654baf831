// The backward kernel of `rope` with norms. The lanes that share a head are one chain of a weight's gradient. They take
// a bundle of heads at a time, and work out its sines while its loads are in flight.
#pragma once

#include "device/core/store.cuh"
#include "ops/rope/gpu/run.cuh"
#include "ops/rows/gpu/chains.cuh"
#include "ops/rows/gpu/team.cuh"

namespace samebits::ops::rope {

/// Where a bundle of q or of k lies. One past the end has no heads.
struct Bundle {
  int row;
  int column;
  int first_head;
  int heads;

  static SB_INLINE Bundle at(const BackwardParams& params, int which, u32 index) {
    const Problem& p = params.problem.reverse;
    if (index >= static_cast<u32>(p.tokens() * params.problem.bundles(which))) return {};
    const int token = params.bundles[which].quotient(static_cast<int>(index));
    const int first = params.bundles[which].remainder(static_cast<int>(index)) * bundle_heads;
    const int heads = static_cast<int>(p.parts[which].in.shape[2]) - first;
    return {params.columns.quotient(token), params.columns.remainder(token), first, heads};
  }

  [[nodiscard]] SB_INLINE u16* head(const View4& view, int h) const {
    return static_cast<u16*>(view.data) + head_offset(view, row, column, first_head) + h * view.stride[2];
  }
};

/// One lane's channels of a chain.
template <Config C>
class BackwardLane {
 public:
  float sums[run] = {};

  SB_INLINE BackwardLane(const BackwardProblem& problem, int which)
      : p_(problem.reverse), part_(p_.parts[which]), input_(problem.inputs[which]), dim_(problem.dim()) {
#pragma unroll
    for (int i = 0; i < run; ++i) {
      weights_[i] = first() + i < dim_ ? core::read_float(part_.weight, first() + i) + p_.weight_offset : 0;
    }
  }

  /// Every lane of the warp takes part. `turns` are the frequencies, in shared memory.
  SB_INLINE void take(const Bundle& bundle, const Bundle& later, const u64* turns) {
    const auto position = static_cast<u64>(p_.positions.at(bundle.row, bundle.column));
    Run<C> x[bundle_heads];
    Run<C> grad[bundle_heads];
#pragma unroll
    for (int h = 0; h < bundle_heads; ++h) {
      const int end = h < bundle.heads ? dim_ : 0;
      x[h] = Run<C>::load(bundle.head(input_, h), end, [](int i) { return first() + i; });
      grad[h] = Run<C>::load(bundle.head(part_.in, h), end, [](int i) { return first() + i; });
    }
    prefetch(later);
    Rotation rotations[run];  // with the sine negated for the first of a pair
#pragma unroll
    for (int i = 0; i < run; ++i) {
      const Pairing with = channel_pairing<C>(p_, i);
      rotations[i] = rotation_by(position * turns[with.pair % (max_dim / 2)], p_.frequencies.magnitude);
      if (with.is_first) rotations[i].sin = -rotations[i].sin;
    }
#pragma unroll
    for (int h = 0; h < bundle_heads; ++h) finish(bundle, h, x[h], grad[h], rotations);
  }

 private:
  static SB_INLINE int first() { return first_channel<C>(); }

  /// Each lane asks L2 for one piece of the bundle's heads.
  SB_INLINE void prefetch(const Bundle& bundle) const {
    constexpr int in_head = greater(C.lanes / bundle_heads, 1);
    const auto lane = static_cast<int>(threadIdx.x % C.lanes);
    const int channel = lane % in_head * run * bundle_heads;
    if (lane / in_head >= bundle.heads || channel >= dim_) return;
    ptx::prefetch_to_l2(bundle.head(input_, lane / in_head) + channel);
    ptx::prefetch_to_l2(bundle.head(part_.in, lane / in_head) + channel);
  }

  SB_INLINE void finish(const Bundle& bundle, int h, const Run<C>& x, const Run<C>& own, const Rotation* rotations) {
    const bool exists = h < bundle.heads;
    Run<C> partners;
    if constexpr (!C.interleaved) {
      partners = Run<C>::load(bundle.head(part_.in, h), exists ? max_dim : 0, [&](int i) {
        return channel_turns<C>(p_, i) ? channel_pairing<C>(p_, i).partner : max_dim;
      });
    }
    const auto grad = [&](int i) {
      const float partner = C.interleaved ? own[i ^ 1] : partners[i];
      return channel_turns<C>(p_, i) ? rotated(own[i], partner, rotations[i].cos, rotations[i].sin) : own[i];
    };
    const auto across_head = [](const auto& term) {
      return rows::butterfly<1, C.lanes>(rows::Plus(), [&](int) { return rows::tree<run>(rows::Plus(), term); });
    };
    const rows::NormSums head_sums = {across_head([&](int i) { return x[i] * x[i]; }),
                                      across_head([&](int i) { return x[i] * (grad(i) * weights_[i]); })};
    const rows::NormGradient gradient(head_sums, dim_, p_.eps);
    if (!exists) return;
    const auto out = Run<C>::of([&](int i) { return gradient.of_x(x[i], grad(i) * weights_[i]); });
    store_run<C.aligned>(bundle.head(part_.out, h) + first(), out.words, dim_ - first());
#pragma unroll
    for (int i = 0; i < run; ++i) sums[i] = gradient.add_to_weight(sums[i], x[i], grad(i));
  }

  const Problem& p_;
  const Heads& part_;
  const View4& input_;
  int dim_;
  float weights_[run];  // with the offset
};

template <BackwardConfig C>
__global__ void __launch_bounds__(rows::part_threads, C.heads.aligned ? 2 : 1)
    rope_backward(const __grid_constant__ BackwardParams params) {
  constexpr u32 teams = rows::part_threads / C.heads.lanes;
  __shared__ u64 turns[max_dim / 2];
  __shared__ float sums[rows::part_threads * run];
  const BackwardProblem& problem = params.problem;
  if (threadIdx.x < max_dim / 2) turns[threadIdx.x] = problem.reverse.frequencies.turns[threadIdx.x];
  __syncthreads();
  ptx::pdl_wait_and_launch_dependents();

  for (u32 part = blockIdx.x; part < static_cast<u32>(params.parts); part += gridDim.x) {
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      BackwardLane<C.heads> lane(problem, which);
      const auto bundles = static_cast<u32>(problem.reverse.tokens() * problem.bundles(which));
#pragma unroll 1
      for (u32 first = part * teams; first < bundles; first += params.parts * teams) {
        const u32 index = first + threadIdx.x / C.heads.lanes;
        lane.take(Bundle::at(params, which, index), Bundle::at(params, which, index + params.bundles_ahead), turns);
      }
      if constexpr (C.sums_weights) {
#pragma unroll
        for (int i = 0; i < run; ++i) sums[threadIdx.x * run + i] = lane.sums[i];
        float* part_sums = problem.grad_weights[which].parts + i64{part} * problem.dim();
        rows::join_chains(sums, teams, C.heads.lanes * run, part_sums, problem.dim());
      }
    }
  }
}

}  // namespace samebits::ops::rope
