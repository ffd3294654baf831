// cp.async copies a few bytes from global to shared memory. Each thread issues its own.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

SB_INLINE void cp_async_4(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Reads only the first `bytes`, and writes zeros for the rest.
SB_INLINE void cp_async_4(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Reads only the first `bytes`, and writes zeros for the rest.
SB_INLINE void cp_async_8(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

SB_INLINE void cp_async_16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Reads only the first `bytes`, and writes zeros for the rest.
SB_INLINE void cp_async_16(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Holds the barrier's phase open until this thread's copies so far have landed.
SB_INLINE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Makes a group, which may be empty, of this thread's copies since the last.
SB_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest `Pending` groups.
template <int Pending>
SB_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

SB_INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace samebits::ptx
