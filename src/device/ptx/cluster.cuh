// Reading the shared memory of other blocks in a cluster.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

/// Waits for the cluster's threads, and sees what each has written to its own block's shared memory. Unlike a plain
/// release, it doesn't wait for global stores.
SB_INLINE void cluster_share() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
  cluster_wait();
}

/// What block `rank` has in the place of this block's `*shared`. That block must not have ended.
template <class T>
SB_INLINE T load_from_block(const T* shared, int rank) {
  u32 address = static_cast<u32>(__cvta_generic_to_shared(shared));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  if constexpr (sizeof(T) == 8) {
    u64 bits = 0;
    asm volatile("ld.shared::cluster.b64 %0, [%1];" : "=l"(bits) : "r"(address) : "memory");
    return __builtin_bit_cast(T, bits);
  } else {
    u32 bits = 0;
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
    return __builtin_bit_cast(T, bits);
  }
}

}  // namespace samebits::ptx
