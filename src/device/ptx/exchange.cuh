// Words in global memory that thread blocks pass to each other while they run.
#pragma once

#include "device/ptx/grid.cuh"

namespace samebits::ptx {

// The whole GPU sees such a word change at once. It orders no other access.

SB_INLINE void store_relaxed(u64* address, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

SB_INLINE u64 load_relaxed(const u64* address) {
  u64 word = 0;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

SB_INLINE u64 fetch_and_increment(u64* address) {
  u64 before = 0;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(address) : "memory");
  return before;
}

// A flag. Whoever acquires what was released also sees all that came before the release.

SB_INLINE void store_release(void* address, u32 word) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

SB_INLINE u32 load_acquire(const void* address) {
  u32 word = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

/// Unlike a store, this passes a release on to whoever acquires the new word.
SB_INLINE void raise_flag(void* address, u32 word) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

/// A relaxed load, which orders nothing.
SB_INLINE u32 peek_at_flag(const void* address) {
  u32 word = 0;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

/// Extends the order of this thread's ordinary accesses to global memory to its later bulk copies.
SB_INLINE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Counts the iterations of a spin loop. In tests it turns a deadlock into a launch failure, after many seconds.
class SpinTimeout {
 public:
  SB_INLINE void tick() {
#ifdef SAMEBITS_BOUNDED_WAITS
    if (++polls_ == 1 << 25) __trap();
#endif
  }

 private:
  [[maybe_unused]] int polls_ = 0;
};

}  // namespace samebits::ptx
