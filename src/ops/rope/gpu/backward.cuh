// The backward kernel of `rope` with norms. The lanes that share a head are one chain of a weight's gradient. They take
// a bundle of heads at a time from a ring in shared memory, where a lane also finds its channels' partners.
#pragma once

#include "device/core/store.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/rope/gpu/run.cuh"
#include "ops/rows/gpu/chains.cuh"
#include "ops/rows/gpu/lane_ring.cuh"

namespace samebits::ops::rope {

/// One lane's work on a chain of q's weight, and then on one of k's.
template <Config C>
class BackwardLane {
 public:
  static constexpr u32 teams = rows::part_threads / C.lanes;

  /// `turns` are the frequencies, in shared memory.
  SB_INLINE BackwardLane(const BackwardParams& params, u32 part, const u64* turns)
      : params_(params), p_(params.problem.reverse), turns_(turns), start_(part * teams), fetched_(start_) {
    now_ = fetch_next();
    next_ = fetch_next();
  }

  /// Call it with 0 for q, and then with 1 for k. It leaves the lane's sums in `chain`.
  SB_INLINE void run_chain(int which, float* chain) {
    const Heads& part = p_.parts[which];
    float weights[run];
    float sums[run] = {};
#pragma unroll
    for (int i = 0; i < run; ++i) {
      weights[i] = first() + i < dim() ? core::read_float(part.weight, first() + i) + p_.weight_offset : 0;
    }
#pragma unroll 1
    for (u32 bundle = start_; bundle < params_.all_bundles[which]; bundle += chains()) {
      Rotation rotations[run];
#pragma unroll
      for (int i = 0; i < run; ++i) rotations[i] = rotation_of(i);
      ring_.wait();
      __syncwarp();
#pragma unroll 2
      for (int head = 0; head < bundle_heads; ++head) finish(head, part.out.stride[2], rotations, weights, sums);
      __syncwarp();
      now_ = next_;
      next_ = fetch_next();
    }
#pragma unroll
    for (int i = 0; i < run; ++i) chain[i] = sums[i];
  }

 private:
  static_assert(rows::ring_stages == 2);

  /// What a lane knows of a bundle that it has fetched.
  struct Bundle {
    u64 position;
    u16* out;
    int heads;  // from its first to the token's last; 0 past the end
  };

  static SB_INLINE int first() { return first_channel<C>(); }
  static constexpr int x_offset(int head) { return head * BackwardConfig::head_bytes; }
  static constexpr int grad_offset(int head) { return x_offset(bundle_heads + head); }
  [[nodiscard]] SB_INLINE int dim() const { return params_.problem.dim(); }
  [[nodiscard]] SB_INLINE u32 chains() const { return params_.parts * teams; }

  /// The bundles of k follow those of q without a pause.
  SB_INLINE Bundle fetch_next() {
    if (!fetches_k_ && fetched_ >= params_.all_bundles[0]) {
      fetches_k_ = true;
      fetched_ = start_;
    }
    const u32 index = fetched_ + threadIdx.x / C.lanes;
    fetched_ += chains();
    return fetches_k_ ? fetch<1>(index) : fetch<0>(index);
  }

  template <int Which>
  SB_INLINE Bundle fetch(u32 index) {
    const Heads& part = p_.parts[Which];
    const View4& input = params_.problem.inputs[Which];
    const bool exists = index < params_.all_bundles[Which];
    const int bundle = exists ? static_cast<int>(index) : 0;
    const int token = params_.bundles[Which].quotient(bundle);
    const int first_head = params_.bundles[Which].remainder(bundle) * bundle_heads;
    const int row = params_.columns.quotient(token);
    const int column = params_.columns.remainder(token);
    const int heads = exists ? ptx::narrow(input.shape[2]) - first_head : 0;
    const auto at = [&](const View4& view) {
      return static_cast<u16*>(view.data) + head_offset(view, row, column, first_head) + first();
    };
#pragma unroll
    for (int head = 0; head < bundle_heads; ++head) {
      const int count = head < heads ? dim() - first() : 0;
      ring_.template fetch<C.x, run, C.aligned>(x_offset(head), at(input) + head * input.stride[2], count);
      ring_.template fetch<C.x, run, C.aligned>(grad_offset(head), at(part.in) + head * part.in.stride[2], count);
    }
    ring_.commit();
    return {static_cast<u64>(p_.positions.at(row, column)), at(part.out), heads};
  }

  /// The sine is negated for the first of a pair. A phase's high word is accurate enough for the special-function unit.
  [[nodiscard]] SB_INLINE Rotation rotation_of(int i) const {
    if (!channel_turns<C>(p_, i)) return {1, 0};
    const Pairing with = channel_pairing<C>(p_, i);
    const float angle =
        static_cast<float>(static_cast<int>(now_.position * turns_[with.pair] >> 32)) * (6.2831855F * 0x1p-32F);
    const float magnitude = p_.frequencies.magnitude;
    return {ptx::cos(angle) * magnitude, ptx::sin(angle) * (with.is_first ? -magnitude : magnitude)};
  }

  /// Every lane of the warp takes part.
  SB_INLINE void finish(int head, i64 stride, const Rotation* rotations, const float* weights, float* sums) const {
    const auto read = [&](int offset, const auto& channel_of) {
      const u16* channels =
          reinterpret_cast<const u16*>(ring_.place(offset)) + threadIdx.x % 32 / C.lanes * u64{C.lanes} * run;
      return Run<C>::load(channels, max_dim, channel_of);
    };
    const auto own_channel = [](int i) { return first() + i; };
    const Run<C> x = read(x_offset(head), own_channel);
    const Run<C> own = read(grad_offset(head), own_channel);
    const Run<C> partners = C.interleaved ? own : read(grad_offset(head), [&](int i) {
      return channel_turns<C>(p_, i) ? channel_pairing<C>(p_, i).partner : first() + i;
    });
    float grad[run];
    rows::NormSums head_sums;
#pragma unroll
    for (int i = 0; i < run; ++i) {
      grad[i] = rotated(own[i], partners[C.interleaved ? i ^ 1 : i], rotations[i].cos, rotations[i].sin);
      head_sums.add(x[i], grad[i], weights[i]);
    }
    const rows::NormGradient gradient(rows::across_lanes<C.lanes>(head_sums), params_.inverse_dim, p_.eps);
    const bool exists = head < now_.heads;
    const auto out = Run<C>::of([&](int i) { return gradient.of_x(x[i], grad[i], weights[i]); });
    store_run<C.aligned>(now_.out + head * stride, out.words, exists ? dim() - first() : 0);
#pragma unroll
    for (int i = 0; i < run; ++i) sums[i] = exists ? gradient.add_to_weight(sums[i], x[i], grad[i]) : sums[i];
  }

  const BackwardParams& params_;
  const Problem& p_;
  const u64* turns_;
  u32 start_;    // the block's first bundle
  u32 fetched_;  // the block's next bundle to fetch
  bool fetches_k_ = false;
  rows::LaneRing<BackwardConfig::stage_bytes> ring_;
  Bundle now_;
  Bundle next_;
};

template <BackwardConfig C>
__global__ void __launch_bounds__(rows::part_threads, C.heads.aligned ? 2 : 1)
    rope_backward(const __grid_constant__ BackwardParams params) {
  using Lane = BackwardLane<C.heads>;
  __shared__ __align__(16) u64 turns[max_dim / 2];
  __shared__ float sums[rows::part_threads][run];
  const BackwardProblem& problem = params.problem;
  if (threadIdx.x < max_dim / 2) turns[threadIdx.x] = problem.reverse.frequencies.turns[threadIdx.x];
  __syncthreads();
  ptx::pdl_wait_and_launch_dependents();

  for (u32 part = blockIdx.x; part < static_cast<u32>(params.parts); part += gridDim.x) {
    Lane lane(params, part, turns);
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      lane.run_chain(which, sums[threadIdx.x]);
      if constexpr (C.sums_weights) {
        float* part_sums = problem.grad_weights[which].parts + i64{part} * problem.dim();
        rows::join_chains(sums[0], Lane::teams, C.heads.lanes * run, part_sums, problem.dim());
      }
    }
    ptx::cp_async_wait_all();  // the fetches past the end write zeros
  }
}

}  // namespace samebits::ops::rope
