// A producer/consumer pipeline: a ring of shared-memory stages with full and empty mbarriers. Each role has its copy.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/barrier.cuh"

namespace samebits::core {

/// A stage is full once the producer has arrived and the bytes that it expects have landed, and empty once every
/// consumer warp has released it. If the cluster shares the ring, any block's producer may fill part of every block's
/// stage, so a stage is empty only when the whole cluster has released it.
template <int Stages, int StageBytes, bool ClusterWide = true>
class Ring {
 public:
  SB_INLINE Ring(u32 stages, u32 barriers) : stages_(stages), barriers_(barriers) {}

  /// One thread calls this, before the cluster synchronizes.
  SB_INLINE void init(int consumer_warps, int producer_arrivals = 1) const {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(full(stage), producer_arrivals);
      ptx::mbarrier_init(empty(stage), consumer_warps * (ClusterWide ? ptx::cluster_size() : 1));
    }
  }

  [[nodiscard]] SB_INLINE int stage() const { return stage_; }
  [[nodiscard]] SB_INLINE u32 address() const { return stages_ + stage_ * StageBytes; }
  [[nodiscard]] SB_INLINE u32 full_barrier() const { return full(stage_); }
  [[nodiscard]] SB_INLINE u32 empty_barrier() const { return empty(stage_); }

  SB_INLINE void advance() {
    if (++stage_ == Stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // The producer's side. A fresh barrier counts as having completed the phase before its first.

  SB_INLINE void wait_until_empty() const { ptx::mbarrier_wait(empty(stage_), parity_ ^ 1); }

  /// Has one lane of the warp run `issue(barrier)`, which starts copies of `bytes` to the next stage.
  template <class Issue>
  SB_INLINE void fill(int bytes, Issue issue) {
    wait_until_empty();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect_tx(full_barrier(), bytes);
      issue(full_barrier());
    }
    advance();
  }

  /// Arrives for what the warp has written to the stage itself.
  SB_INLINE void publish() const {
    __syncwarp();
    if (ptx::elect_one()) ptx::mbarrier_arrive(full_barrier());
  }

  /// The producer's tail. Other blocks arrive at this block's barriers, so it must not exit before they are done.
  SB_INLINE void drain() {
#pragma unroll 1
    for (int i = 0; i < Stages; ++i, advance()) wait_until_empty();
  }

  // The consumers' side. A tensor core reads a stage after the warp has moved on, so the release names the stage.

  SB_INLINE void wait_until_full() const { ptx::mbarrier_wait(full(stage_), parity_); }

  SB_INLINE void release(int stage, bool really = true) const {
    if constexpr (ClusterWide) {
      if (really && lane_index() < ptx::cluster_size()) ptx::mbarrier_arrive_at(empty(stage), lane_index());
    } else {
      if (really && lane_index() == 0) ptx::mbarrier_arrive(empty(stage));
    }
  }

  SB_INLINE void release_and_advance() {
    release(stage_);
    advance();
  }

 private:
  [[nodiscard]] SB_INLINE u32 full(int stage) const { return barriers_ + 8 * stage; }
  [[nodiscard]] SB_INLINE u32 empty(int stage) const { return barriers_ + 8 * (Stages + stage); }

  u32 stages_;
  u32 barriers_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace samebits::core
