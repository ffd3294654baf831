// The ring of stages, which cp.async fills and one barrier a stage guards.
//
// Stage g holds block g of K of a 16-bit operand. Of a narrow one it holds block g + 1, which is widened into one of
// two buffers while block g is multiplied from the other. So a kernel that widens starts at stage −1.
#pragma once

#include "device/core/sm80/tile.cuh"
#include "ops/gemm/sm80/config.h"

namespace samebits::ops::gemm::sm80 {

/// Warps of different roles come here by different instructions, which `__syncthreads` does not allow.
template <Config C>
SB_INLINE void sync_block() {
  ptx::named_barrier_sync(0, C.threads());
}

template <Config C>
class Stages {
 public:
  static constexpr int count = C.shared().stages;
  static constexpr int bytes = C.shared().stage_bytes;
  static constexpr int first = C.widens() ? -1 : 0;

  SB_INLINE explicit Stages(u32 shared) : shared_(shared), current_(shared), free_(shared + (count - 1) * bytes) {}

  [[nodiscard]] SB_INLINE int index() const { return index_; }
  [[nodiscard]] SB_INLINE u32 current() const { return current_; }
  /// The previous stage's memory, which stage `index() + count - 1` takes.
  [[nodiscard]] SB_INLINE u32 free() const { return free_; }
  [[nodiscard]] SB_INLINE u32 widened(int block) const {
    return shared_ + count * bytes + (block & 1) * C.shared().widened_bytes;
  }

  /// Waits until the current stage has landed, and every warp is done with the previous one.
  static SB_INLINE void wait() {
    ptx::cp_async_wait<count - 2>();
    sync_block<C>();
  }

  /// The same for all stages, after which the epilogue may have their memory.
  static SB_INLINE void drain() {
    ptx::cp_async_wait<0>();
    sync_block<C>();
  }

  SB_INLINE void advance() {
    free_ = current_;
    current_ = current_ == shared_ + (count - 1) * bytes ? shared_ : current_ + bytes;
    ++index_;
  }

 private:
  static_assert(count >= 2 && core::fits_shared_memory<C.shared().bytes, 1024 * C.gemm.shared_kib>());

  u32 shared_;
  u32 current_;
  u32 free_;
  int index_ = first;
};

}  // namespace samebits::ops::gemm::sm80
