#pragma once

#include "machine/global_memory.h"
#include "machine/overlap.h"
#include "machine/program.h"

namespace samebits::emulated {

struct Extents {
  u32 x = 1;
  u32 y = 1;
  u32 z = 1;

  [[nodiscard]] u64 count() const { return u64{x} * y * z; }
  [[nodiscard]] Extents coordinates(u64 index) const {
    if (index < x) return {static_cast<u32>(index), 0, 0};
    return {static_cast<u32>(index % x), static_cast<u32>(index / x % y), static_cast<u32>(index / x / y)};
  }
};

struct Launch {
  const Program& program;
  Extents blocks;
  Extents threads;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  GlobalMemory memory;
  u64 seed;
  Overlap overlap;
  GlobalRaces races = {};
  /// Set by whatever could end another warp's wait.
  bool progressed = false;
};

/// Runs the grid to its end. Blocks start in a seeded order, few are resident at once, and their warps take uneven
/// turns.
void run(Launch& launch);

}  // namespace samebits::emulated
