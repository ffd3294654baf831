// Warp specialization. Warpgroup 0 is the producer, which issues every load; the others are consumers.
#pragma once

#include "device/core/layout.h"
#include "device/ptx/barrier.cuh"
#include "device/ptx/grid.cuh"

namespace samebits::core {

inline constexpr u32 all_lanes = 0xffffffff;

SB_INLINE int lane_index() { return static_cast<int>(threadIdx.x % warp_threads); }

/// Tells the compiler that a value is warp-uniform, so that descriptors made from it stay in uniform registers.
SB_INLINE int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

SB_INLINE int warp_index() { return uniform(static_cast<int>(threadIdx.x / warp_threads)); }

/// Runs `set_up()` in every thread while the previous kernel drains (PDL). Then it runs `produce(warp)` in the first
/// `ProducerWarps` warps and `consume(warp)` in each consumer warp, both numbered from 0. `set_up` initializes
/// barriers, and must not touch global memory. Until a role has called `pdl_wait`, it writes nothing there and relies
/// on nothing that it reads.
template <int ProducerWarps, int Consumers, int ConsumerRegisters, int BlocksPerSm = 1, class SetUp, class Produce,
          class Consume>
SB_INLINE void start_roles(SetUp set_up, Produce produce, Consume consume) {
  // The warpgroups start with equal shares of the SM's registers. Two have enough without trading.
  constexpr bool trade_registers = (Consumers + 1) * BlocksPerSm > 2;
  constexpr int share = 512 / BlocksPerSm / (Consumers + 1) / 8 * 8;
  constexpr int producer_registers = (Consumers + 1) * share - Consumers * ConsumerRegisters;

  set_up();
  ptx::fence_mbarrier_init();
  __syncthreads();
  if (ptx::cluster_size() > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  const int warp = warp_index();
  if (warp < warpgroup_warps) {
    if constexpr (trade_registers) ptx::setmaxnreg_dec<producer_registers>();
    if (warp < ProducerWarps) produce(warp);
  } else {
    if constexpr (trade_registers) ptx::setmaxnreg_inc<ConsumerRegisters>();
    consume(warp - warpgroup_warps);
  }
}

/// The same, with roles that start once the previous kernel has ended.
template <int ProducerWarps, int Consumers, int ConsumerRegisters, class SetUp, class Produce, class Consume>
SB_INLINE void run_roles(SetUp set_up, Produce produce, Consume consume) {
  const auto following = [](auto& role) {
    return [&](int warp) {
      ptx::pdl_wait_and_launch_dependents();
      role(warp);
    };
  };
  start_roles<ProducerWarps, Consumers, ConsumerRegisters>(set_up, following(produce), following(consume));
}

}  // namespace samebits::core
