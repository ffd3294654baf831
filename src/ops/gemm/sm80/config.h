// What the host and the portable GEMM kernel share: the template argument, the layout of shared memory, the parameters.
#pragma once

#include "ops/gemm/common/config.h"
#include "ops/gemm/sm80/shapes.h"

namespace samebits::ops::gemm::sm80 {

/// `ptx::mma` multiplies blocks of this many rows and columns.
inline constexpr int mma_side = 16;
inline constexpr int max_stages = 8;

/// A tile's share of one matrix: `a`, `b`, or one half of a gated `b`.
struct OperandLayout {
  DType type;
  Format blocks;
  DType mma_type;
  bool transposed;
  int rows;
  int block_k;
  int elements = 0;  // offsets in a stage
  int scales = 0;
  int widened = 0;  // the offset in a buffer of widened tiles

  /// A *narrow* operand is widened on its way to the tensor core.
  SB_CONSTEVAL bool narrow() const { return !is_16_bit(type); }
  SB_CONSTEVAL core::TileShape loaded() const {
    return transposed ? core::TileShape{type, block_k, rows} : core::TileShape{type, rows, block_k / values_in(type)};
  }
  SB_CONSTEVAL core::TileShape multiplied() const {
    return narrow() ? core::TileShape{mma_type, rows, block_k} : loaded();
  }

  /// The block scales that a row has in a stage, and the words that hold them. One-byte scales keep their place within
  /// a word, so they may start up to 3 bytes in.
  SB_CONSTEVAL int scales_in_stage() const {
    return blocks == Format::plain ? 0 : ceil_div(block_k, block_length(blocks));
  }
  SB_CONSTEVAL int scale_words() const {
    return scales_elements(blocks) ? ceil_div(scales_in_stage() + 3, 4) : scales_in_stage();
  }
};

/// The stages come first, and then two buffers of widened tiles. The epilogue reuses the memory of both.
struct SharedLayout {
  OperandLayout a;
  OperandLayout b;
  OperandLayout up;  // has no rows unless the activation is gated
  int stages = 0;
  int stage_bytes = 0;
  int widened_bytes = 0;  // of one buffer
  EpilogueLayout epilogue = {};
  int bytes = 0;
};

struct Config {
  // The features and the tile. Its stages and warps are Hopper's, and don't hold here. `aligned` also says that the
  // operands' rows end on multiples of 16 bytes.
  gemm::Config gemm;

  SB_KERNEL(gemm::sm80::gemm_sm80, "ops/gemm/sm80/gemm.cuh", gemm);

  SB_CONSTEVAL bool on_large_sm() const { return gemm.shared_kib >= large_sm_kib; }
  /// A narrow `a` always has a narrow `b`.
  SB_CONSTEVAL bool widens() const { return !is_16_bit(gemm.b); }
  SB_CONSTEVAL bool fp8_product() const { return is_fp8(gemm.a) && !gemm.dequantizes(); }
  /// FP16 holds every value of both FP8 types, and takes the fewest instructions to reach.
  SB_CONSTEVAL DType mma_type() const { return fp8_product() ? DType::f16 : gemm.mma_type(); }
  SB_CONSTEVAL bool promotes() const { return fp8_product() || scales_partial_sums(gemm.b_blocks); }

  SB_CONSTEVAL Shape shape() const {
    Shape found = {};
    for (const Shape& each : widens() ? widening_shapes : direct_shapes) {
      if (each.m == gemm.block_m && each.n == gemm.block_n) found = each;
    }
    // A warp holds gates and their up values, at least a block of each.
    if (gemm.gated()) found.warp_n = greater(found.warp_n, 2 * mma_side);
    return found;
  }

  /// The multiplying warps come first, numbered along N and then along M.
  SB_CONSTEVAL int warps_along_n() const { return gemm.block_n / shape().warp_n; }
  SB_CONSTEVAL int multiplying_warps() const { return gemm.block_m / shape().warp_m * warps_along_n(); }
  SB_CONSTEVAL bool specialized() const { return shape().producer_warps > 0; }
  SB_CONSTEVAL int threads() const { return (multiplying_warps() + shape().producer_warps) * core::warp_threads; }
  SB_CONSTEVAL int producer_threads() const {
    return specialized() ? shape().producer_warps * core::warp_threads : threads();
  }
  /// How many blocks an SM has registers for, at the least.
  SB_CONSTEVAL int blocks_per_sm() const { return specialized() || threads() <= core::warpgroup_threads ? 2 : 1; }

  /// The shared epilogue sees a warp's part as a tile of 16-bit operands.
  SB_CONSTEVAL gemm::Config epilogue() const {
    gemm::Config plain = gemm;
    plain.a = plain.b = dequantized_type(gemm.a);
    plain.a_blocks = plain.b_blocks = Format::plain;
    plain.block_n = static_cast<u16>(shape().warp_n);
    plain.aligned = gemm.aligned && plain.out_rows().row_bytes() >= 16;
    return plain;
  }

  SB_CONSTEVAL SharedLayout shared() const {
    // A stage has at least a sector of each row, which is 32 bytes.
    const int least_k = gemm.a == DType::e2m1x2 || gemm.b == DType::e2m1x2 ? 64 : 32;
    SharedLayout layout = stages_of(shape().block_k);
    while (layout.stages < 3 && layout.a.block_k > least_k) layout = stages_of(layout.a.block_k / 2);

    const gemm::Config plain = epilogue();
    Allocator after_sums(0);
    layout.epilogue = {.staging = after_sums.take(multiplying_warps() * plain.warp_staging_bytes()),
                       .columns = after_sums.take(multiplying_warps() * plain.columns_bytes()),
                       .portable = true,
                       .maxima = after_sums.take(4 * multiplying_warps() * gemm.block_m)};
    layout.bytes = greater(layout.stages * layout.stage_bytes + 2 * layout.widened_bytes, after_sums.end());
    return layout;
  }

  SB_CONSTEVAL int steps() const { return shared().a.block_k / mma_side; }  // of a stage

  /// As many stages of this length as fit.
  SB_CONSTEVAL SharedLayout stages_of(int block_k) const {
    const OperandLayout b = {gemm.b, gemm.b_blocks, mma_type(), gemm.b_transposed, gemm.out_columns(), block_k};
    SharedLayout layout = {{gemm.a, gemm.a_blocks, mma_type(), gemm.a_transposed(), gemm.block_m, block_k}, b, b};
    if (!gemm.gated()) layout.up.rows = 0;
    Allocator stage(0);
    Allocator widened(0);
    OperandLayout* const operands[] = {&layout.a, &layout.b, &layout.up};
    for (OperandLayout* operand : operands) {
      operand->elements = stage.take(operand->loaded().bytes());
      operand->scales = stage.take(round_up(4 * operand->rows * operand->scale_words(), 128));
      operand->widened = widened.take(operand->narrow() ? operand->multiplied().bytes() : 0);
    }
    layout.stage_bytes = stage.end();
    layout.widened_bytes = widened.end();
    const int kib = on_large_sm() ? shape().large_kib : shape().small_kib;
    layout.stages = lesser((1024 * kib - 2 * widened.end()) / stage.end(), max_stages);
    return layout;
  }
};

/// The tensor maps stay unset.
template <bool Keeps>
struct Params : KernelParams<Keeps> {
  Loaded loaded;
};

/// Several products in one launch. Each has a run of the grid's blocks to itself.
struct MergedConfig {
  gemm::Config gemm;

  SB_KERNEL(gemm::sm80::gemm_sm80_merged, "ops/gemm/sm80/gemm.cuh", gemm);
};

struct MergedParams {
  Params<false> products[max_merged];
  u32 first_blocks[max_merged];
};

}  // namespace samebits::ops::gemm::sm80
