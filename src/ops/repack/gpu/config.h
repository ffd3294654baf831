#pragma once

#include "common/base.h"

namespace samebits::ops::repack {

inline constexpr int threads = 256;
inline constexpr int tile = 64;  // a block copies `tile` × `tile` elements of the last two axes at a time

struct Config {
  int element_bytes = 0;

  SB_KERNEL(repack::repack, "ops/repack/gpu/repack.cuh", element_bytes);
};

struct Params {
  View4 from;
  View4 to;  // the same shape; its rows are dense, and padded to 16 bytes
  bool read_along_rows = true;

  [[nodiscard]] constexpr i64 tiles_along(int axis) const { return ceil_div<i64>(to.shape[axis], tile); }
  [[nodiscard]] constexpr i64 tiles() const { return to.shape[0] * to.shape[1] * tiles_along(2) * tiles_along(3); }
};

}  // namespace samebits::ops::repack
