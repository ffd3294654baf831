// The operations that protocol.h is written against, in PTX. A whole warp calls each, and it takes effect once.
#pragma once

#include "device/core/mailbox.cuh"
#include "device/ptx/cluster_sm100.cuh"
#include "device/ptx/tcgen05.cuh"
#include "ops/gemm/sm100/config.h"

namespace samebits::ops::gemm::sm100 {

template <Config C>
class Pipeline {
 public:
  static_assert(core::fits_shared_memory<C.shared().bytes, 1024 * C.gemm.shared_kib>() && C.stages() > 1);
  static_assert(core::descriptors_reach<C.stages() * C.stage_bytes()>());
  static_assert(C.tmem_columns() <= core::tmem_columns && C.gemm.block_m == block_m);

  SB_INLINE explicit Pipeline(u32 shared) : shared_(shared), mailbox_(shared + C.shared().mailbox) {}

  /// One thread calls this, before the cluster synchronizes.
  SB_INLINE void init() const {
#pragma unroll
    for (int i = 0; i < barrier_kinds * max_slots; ++i) {
      const auto kind = static_cast<Barrier>(i / max_slots);
      ptx::mbarrier_init(barrier(kind, i % max_slots), protocol().arrivals(kind, cluster_size()));
    }
    mailbox_.init(protocol().mailbox_readers());
  }

  static SB_INLINE Protocol protocol() { return C.protocol(); }
  static SB_INLINE int block() { return static_cast<int>(blockIdx.x); }
  static SB_INLINE int rank() { return ptx::cluster_rank(); }
  static SB_INLINE int cluster_size() { return ptx::cluster_size(); }

  [[nodiscard]] SB_INLINE u32 stage(int slot) const { return shared_ + slot * stage_bytes; }
  [[nodiscard]] SB_INLINE u32 barrier(Barrier kind, int slot) const {
    return shared_ + barrier_offset + 8 * (static_cast<int>(kind) * max_slots + slot);
  }

  /// The address of the block's TMEM.
  [[nodiscard]] SB_INLINE u32 tmem() const {
    ptx::tcgen05_fence_after_sync();
    return core::uniform(static_cast<int>(ptx::load_u32(shared_ + C.shared().tmem_address)));
  }

  SB_INLINE void wait(Barrier kind, int slot, u32 parity) const {
    ptx::wait_in_cluster(barrier(kind, slot), parity);
    __syncwarp();
    ptx::tcgen05_fence_after_sync();
  }

  SB_INLINE void expect(Barrier kind, int slot, int bytes) const {
    if (ptx::elect_one()) ptx::mbarrier_arrive_expect_tx(barrier(kind, slot), bytes);
  }

  /// Hands on what the warp has read from TMEM, or else what it has read or written in shared memory.
  SB_INLINE void arrive(Barrier kind, int slot, int rank) const {
    if (kind == Barrier::tmem_empty) ptx::tcgen05_fence_before_sync();
    __syncwarp();
    if (kind != Barrier::tmem_empty) ptx::release_to_cluster();
    if (ptx::elect_one()) ptx::arrive_in_cluster(ptx::mapa(barrier(kind, slot), rank));
  }

  SB_INLINE void commit(Barrier kind, int slot, u16 ranks) const {
    if (!ptx::elect_one()) return;
    if (C.paired() || cluster_size() > 1) return ptx::tcgen05_commit<C.paired()>(barrier(kind, slot), ranks);
    ptx::tcgen05_commit<C.paired()>(barrier(kind, slot));
  }

  SB_INLINE void ask_for_cluster() const {
    if (ptx::elect_one()) ptx::clc_try_cancel(shared_ + C.shared().reply, barrier(Barrier::clc_full, 0));
  }
  [[nodiscard]] SB_INLINE int read_reply() const {
    return core::uniform(ptx::clc_cancelled_block(shared_ + C.shared().reply));
  }
  static SB_INLINE void let_next_grid_start() { ptx::pdl_launch_dependents(); }

  SB_INLINE void send(const Tile& tile) { mailbox_.send(tile); }
  SB_INLINE void send_end() { mailbox_.send({.k_blocks = -1}); }

  /// Runs `visit(tile, k_blocks)` on each tile that the load warp sends.
  template <class Visit>
  SB_INLINE void follow(Visit visit) {
    for (;; mailbox_.release()) {
      const Tile& tile = mailbox_.receive();
      const int k_blocks = core::uniform(tile.k_blocks);
      if (k_blocks < 0) return;
      visit(tile, k_blocks);
    }
  }

 private:
  static constexpr int stage_bytes = C.stage_bytes();
  static constexpr int barrier_offset = C.shared().barriers;

  u32 shared_;
  core::Mailbox<Tile> mailbox_;
};

}  // namespace samebits::ops::gemm::sm100
