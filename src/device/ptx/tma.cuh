// Asynchronous bulk copies by the tensor memory accelerator (TMA). One thread issues each.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// A box's first element, in the axis order of the View4 that the tensor map describes.
struct Coordinates {
  int axis[4];
};

SB_INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

SB_INLINE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(barrier)
      : "memory");
}

/// Whether L2 should give up the lines that a load brings before any others.
SB_INLINE u64 l2_policy(bool evict_first) {
  u64 first = 0;
  u64 normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

SB_INLINE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(to), "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(barrier),
        "l"(policy)
      : "memory");
}

/// Brings the box into L2. That changes nothing that anyone reads, so it needn't wait for those who write the box.
SB_INLINE void tma_prefetch(const TensorMap& map, Coordinates at, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;"
               :
               : "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "l"(policy));
}

/// Delivers the box to the same address, and signals the same barrier, in each block of the mask `ranks`.
SB_INLINE void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(to), "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(barrier), "h"(ranks)
      : "memory");
}

SB_INLINE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

SB_INLINE void bulk_load_multicast(u32 to, const void* from, int bytes, u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(ranks)
      : "memory");
}

SB_INLINE void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :
               : "l"(&map), "r"(at.axis[3]), "r"(at.axis[2]), "r"(at.axis[1]), "r"(at.axis[0]), "r"(from)
               : "memory");
}

SB_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's last `Pending` groups of stores have read their shared memory.
template <int Pending>
SB_INLINE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Orders this thread's ordinary shared-memory accesses before later ones by the TMA unit or a tensor core.
SB_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace samebits::ptx
