// Grids, clusters, warps and registers.
#pragma once

#include "common/base.h"

#define SB_INLINE __device__ __forceinline__

namespace samebits::ptx {

/// For kernels that share their source with Hopper, where the compiler needs other hints.
#if __CUDA_ARCH__ >= 1000
inline constexpr bool on_blackwell = true;
#else
inline constexpr bool on_blackwell = false;
#endif

/// The target's compute capability, such as 89. Where it lacks an instruction, that one's wrapper does the same work in
/// others. TMA, clusters and the later tensor cores have no such stand-ins, so portable kernels don't name them.
#ifdef __CUDA_ARCH__
inline constexpr int capability = __CUDA_ARCH__ / 10;
#else
inline constexpr int capability = 90;  // for nvcc's pass over the host code
#endif

/// The second argument of `__launch_bounds__` for a small kernel that needs no particular number of blocks on an SM.
/// Without one, ptxas for the latest targets would rather spill than let one block fewer fit. Two leave it enough
/// registers.
inline constexpr int any_occupancy = capability >= 107 ? 2 : 0;

// Programmatic dependent launch (PDL) lets a kernel start while the one before it in the stream drains. Before Hopper,
// a kernel starts only once the previous one has ended.

/// Waits until the stream's previous kernel has ended and its writes are visible.
SB_INLINE void pdl_wait() {
  if constexpr (capability >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Lets the stream's next kernel start its set-up as soon as an SM has room for it.
SB_INLINE void pdl_launch_dependents() {
  if constexpr (capability >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

/// In this order, the next kernel can read at its start whatever was written before this one.
SB_INLINE void pdl_wait_and_launch_dependents() {
  pdl_wait();
  pdl_launch_dependents();
}

/// The size and the rank in the cluster as it was launched, which are 1 and 0 in a launch without clusters.
SB_INLINE int cluster_size() {
  int size = 0;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

SB_INLINE int cluster_rank() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

SB_INLINE int cluster_index() {
  int index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

SB_INLINE int cluster_count() {
  int count = 0;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

SB_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
SB_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// True in one lane of a converged warp, the same lane every time.
SB_INLINE bool elect_one() {
  if constexpr (capability < 90) return threadIdx.x % 32 == 0;
  u32 elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Waits at a named barrier until `threads` have synced or arrived there.
SB_INLINE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

SB_INLINE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int Registers>
SB_INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
SB_INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace samebits::ptx
