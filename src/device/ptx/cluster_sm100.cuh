// What Blackwell adds to clusters: cheap fences, loads that signal a CTA pair, and cluster launch control (CLC).
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/ptx/tma.cuh"

namespace samebits::ptx {

/// Every thread of the cluster calls it. What they did before is visible to all after it.
SB_INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// The same place in the shared memory of the cluster's block `rank`.
SB_INLINE u32 mapa(u32 address, u32 rank) {
  u32 remote = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// A hand-over between blocks. Its fences cover shared memory alone, and so cost no more than those within a block.

/// Orders this thread's accesses to its block's shared memory before the async work that its next arrival allows.
SB_INLINE void release_to_cluster() {
  asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

/// `barrier` comes from `mapa`, and may lie in any block. The arrival itself orders nothing.
SB_INLINE void arrive_in_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// As `mbarrier_wait`, for a phase that other blocks may complete.
SB_INLINE void wait_in_cluster(u32 barrier, u32 parity) {
  asm volatile(SB_WAIT(".relaxed.cluster")::"r"(barrier), "r"(parity) : "memory");
  asm volatile(
      "fence.acquire.sync_restrict::shared::cluster.cluster;"
      "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
          : "memory");
}

/// As `tma_load`, but `barrier` may lie in either block of this one's pair.
SB_INLINE void tma_load_for_pair(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(barrier)
      : "memory");
}

/// Each of `ranks` gets the box, and signals the block of its own pair that has the parity of `barrier`'s.
SB_INLINE void tma_load_for_pairs(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(to), "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(barrier), "h"(ranks)
      : "memory");
}

/// Asks to cancel a cluster that has not started. Every block of this cluster gets 16 bytes at `reply`, which count at
/// its `barrier`.
SB_INLINE void clc_try_cancel(u32 reply, u32 barrier) {
#define SB_CANCEL(TO) \
  "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes" TO ".b128 [%0], [%1];"
  if (cluster_size() > 1) {
    asm volatile(SB_CANCEL(".multicast::cluster::all")::"r"(reply), "r"(barrier) : "memory");
  } else {
    asm volatile(SB_CANCEL("")::"r"(reply), "r"(barrier) : "memory");
  }
}

/// The `blockIdx.x` of the cancelled cluster's first block, or −1 if none was left.
SB_INLINE int clc_cancelled_block(u32 reply) {
  int block = -1;
  asm volatile(
      "{ .reg .b128 reply; .reg .pred cancelled; ld.shared.b128 reply, [%1];\n"
      "  clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, reply;\n"
      "  @cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, reply; }"
      : "+r"(block)
      : "r"(reply)
      : "memory");
  return block;
}

}  // namespace samebits::ptx
