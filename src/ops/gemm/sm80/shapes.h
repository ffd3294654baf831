// The portable GEMM's tiles. These two tables are all there is to tune, and no number in them changes a result's bits.
#pragma once

namespace samebits::ops::gemm::sm80 {

/// What every portable target lets a block have.
inline constexpr int most_shared_kib = 99;

struct Shape {
  int m;  // of a block's tile
  int n;
  int warp_m;  // of a warp's part
  int warp_n;
  int block_k;     // at most: it is halved where three stages would not fit
  int shared_kib;  // that the stages fill. Two blocks of 80 KiB share an SM of an A100.
  // Warps that only load and widen. A small tile has too few multiplying warps to do that too, and its time is that of
  // their chain of products, which nothing should interrupt. With 0, all warps do both.
  int producer_warps;
};

// clang-format off
/// For two 16-bit operands.
inline constexpr Shape direct_shapes[] = {
    // tile    warp    K    KiB producers
    {128, 256, 64, 64, 32,  99, 0},
    {128, 128, 64, 64, 32,  80, 0},
    {64,  128, 32, 64, 64,  99, 0},
    {64,  64,  32, 32, 64,  80, 0},
    {32,  64,  16, 32, 128, 99, 4},
    {16,  64,  16, 16, 128, 80, 4},
    {16,  32,  16, 16, 128, 72, 4},
    {16,  16,  16, 16, 256, 80, 4},
};

/// For the others. Their warps' parts leave registers for partial sums.
inline constexpr Shape widening_shapes[] = {
    // tile    warp    K    KiB producers
    {128, 128, 64, 32, 64,  99, 0},
    {64,  256, 64, 32, 32,  99, 0},
    {64,  128, 32, 32, 64,  99, 0},
    {64,  64,  32, 32, 64,  80, 4},
    {32,  64,  16, 32, 128, 99, 8},
    {16,  64,  16, 16, 128, 80, 8},
    {16,  32,  16, 16, 256, 99, 8},
    {16,  16,  16, 16, 256, 80, 8},
};
// clang-format on

}  // namespace samebits::ops::gemm::sm80
