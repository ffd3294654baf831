// cp.async for rows that are read a short stretch at a time, and may end anywhere.
#pragma once

#include "device/ptx/copy.cuh"

namespace samebits::ptx {

/// Reads only the first `bytes` of 16, and writes zeros for the rest. L2 fetches the whole line of 128 bytes. Unless
/// `wanted`, it does nothing. Behind a branch, each copy would work out its size anew.
SB_INLINE void cp_async_16_of_line(u32 to, const void* from, int bytes, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(static_cast<u32>(wanted))
               : "memory");
}

}  // namespace samebits::ptx
