// A lane's inputs for its next few steps, which `cp.async` brings to shared memory. The chains of a weight's gradient
// have too few threads to hide the latency of memory otherwise. A lane fetches for itself, so no barrier is needed.
#pragma once

#include "device/ptx/copy.cuh"
#include "ops/rows/common/chains.h"
#include "ops/rows/gpu/team.cuh"

namespace samebits::ops::rows {

/// Each warp has `Stages` of `StageBytes`, in which its lanes' runs lie side by side. All stages are first
/// fetched. Then each step waits for the oldest, uses it, and fetches it again.
template <int StageBytes, int Stages = ring_stages>
class LaneRing {
 public:
  /// Fetches a run of `Run` elements, of which the first `count` exist. The others are 0.
  template <DType Type, int Run, bool Aligned>
  SB_INLINE void fetch(int offset, const void* from, int count) const {
    constexpr int bytes = Run * size_of(Type);
    u8* to = place(offset) + threadIdx.x % 32 * u64{bytes};
    if constexpr (Aligned) {
      const auto address = static_cast<u32>(__cvta_generic_to_shared(to));
      bytes == 16 ? ptx::cp_async_16(address, from, count > 0 ? 16 : 0)
                  : ptx::cp_async_8(address, from, count > 0 ? 8 : 0);
    } else {
      using Alone = Fragment<Shape{.lanes = 1, .held = Run, .run = 1}, Type>;
      Alone values;
      values.load(from, 0, count);
      values.store(to, 0, Run);
    }
  }

  /// Ends a stage's fetches, and turns to the next stage.
  SB_INLINE void commit() {
    ptx::cp_async_commit();
    stage_ = stage_ + 1 == Stages ? 0 : stage_ + 1;
  }

  SB_INLINE void wait() const { ptx::cp_async_wait<Stages - 1>(); }

  /// Where lane 0's run lies.
  [[nodiscard]] SB_INLINE u8* place(int offset) const {
    return shared_at((static_cast<int>(threadIdx.x / 32) * Stages + stage_) * StageBytes + offset);
  }

 private:
  int stage_ = 0;
};

}  // namespace samebits::ops::rows
