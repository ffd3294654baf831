// The portable GEMM's tiles. These two tables are all there is to tune, and no number in them changes a result's bits.
#pragma once

namespace samebits::ops::gemm::sm80 {

/// The shared memory that a block may have, at the least, on the two kinds of SM. The A100's and the B200's are large.
/// Those of the GPUs that also do graphics are small, and have half the tensor core or less.
inline constexpr int large_sm_kib = 163;
inline constexpr int small_sm_kib = 99;

struct Shape {
  int m;  // of a block's tile
  int n;
  int warp_m;  // of a warp's part
  int warp_n;
  int block_k;  // at most: it is halved where three stages would not fit
  // What the stages fill on each kind of SM. Two blocks of 80 KiB share a large one, and two of 48 a small one. A tile
  // of four warps needs that, or each scheduler has one warp, and nothing to do while it waits.
  int large_kib;
  int small_kib;
  // Warps that only load and widen. A small tile has too few multiplying warps to do that too, and its time is that of
  // their chain of products, which nothing should interrupt. With 0, all warps do both.
  int producer_warps;
};

// clang-format off
/// For two 16-bit operands.
inline constexpr Shape direct_shapes[] = {
    // tile    warp    K    KiB      producers
    {128, 256, 64, 64, 64,  144, 99, 0},
    {128, 128, 64, 64, 32,  80,  48, 0},
    {64,  128, 32, 64, 64,  80,  48, 0},
    {64,  64,  32, 32, 64,  80,  48, 0},
    {32,  64,  16, 32, 128, 99,  99, 4},
    {16,  64,  16, 16, 128, 80,  80, 4},
    {16,  32,  16, 16, 128, 72,  72, 4},
    {16,  16,  16, 16, 256, 80,  80, 4},
};

/// For the others. Their warps' parts leave registers for partial sums.
inline constexpr Shape widening_shapes[] = {
    // tile    warp    K    KiB      producers
    {128, 128, 64, 32, 64,  99,  99, 0},
    {64,  256, 64, 32, 32,  99,  99, 0},
    {64,  128, 32, 32, 64,  99,  99, 0},
    {64,  64,  32, 32, 64,  80,  80, 4},
    {32,  64,  16, 32, 128, 99,  99, 8},
    {16,  64,  16, 16, 128, 80,  80, 8},
    {16,  32,  16, 16, 256, 99,  99, 8},
    {16,  16,  16, 16, 256, 80,  80, 8},
};
// clang-format on

}  // namespace samebits::ops::gemm::sm80
