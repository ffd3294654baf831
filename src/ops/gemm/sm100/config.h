// What the host and Blackwell's GEMM kernel share: the template argument, and the layouts of shared memory and TMEM.
#pragma once

#include "device/core/descriptors.h"
#include "ops/gemm/common/config.h"
#include "ops/gemm/sm100/protocol.h"

namespace samebits::ops::gemm::sm100 {

/// A block's tile has a row for each lane of TMEM.
inline constexpr int block_m = core::tmem_lanes;

/// Offsets in shared memory. The stages come first.
struct SharedLayout {
  EpilogueLayout epilogue;
  int reply;  // of cluster launch control (CLC)
  int mailbox;
  int barriers;
  int tmem_address;  // where TMEM was allocated
  int bytes;
};

struct Config {
  gemm::Config gemm;      // the features and the tile. Its stages are Hopper's, and don't hold here.
  bool double_k = false;  // each MMA takes two steps
  u8 pair_size = 1;       // 2 for a CTA pair, whose blocks share each MMA and hold half of b's tile each

  SB_KERNEL(gemm::sm100::gemm_sm100, "ops/gemm/sm100/gemm.cuh", gemm, double_k, pair_size);

  SB_CONSTEVAL bool paired() const { return pair_size == 2; }
  /// The block-scaled MMA applies one-byte scales itself, if both operands have the same format. Other operands that
  /// Hopper dequantizes are dequantized here too.
  SB_CONSTEVAL bool block_scaled() const { return scales_elements(gemm.a_blocks) && gemm.a_blocks == gemm.b_blocks; }
  SB_CONSTEVAL bool dequantizes_b() const { return gemm.dequantizes() && !block_scaled(); }
  SB_CONSTEVAL bool dequantizes_a() const { return gemm.dequantizes_a() && !block_scaled(); }
  SB_CONSTEVAL bool transforms() const { return gemm.dequantizes(); }
  SB_CONSTEVAL bool promotes() const { return transforms() ? scales_partial_sums(gemm.b_blocks) : is_fp8(gemm.a); }

  SB_CONSTEVAL core::Mma mma() const {
    using enum core::MmaKind;
    const DType a = dequantizes_b() ? gemm.mma_type() : gemm.a;
    const core::MmaKind scaled = gemm.a_blocks == Format::mxfp8 ? mxf8 : gemm.a_blocks == Format::mxfp4 ? mxf4 : nvf4;
    const core::MmaKind plain = is_fp8(a) ? f8 : f16;
    return {.kind = block_scaled() ? scaled : plain,
            .a = a,
            .b = dequantizes_b() ? a : gemm.b,
            .m = block_m * pair_size,
            .n = gemm.block_n,
            .b_transposed = gemm.b_transposed,
            .double_k = double_k};
  }

  /// Beside the warpgroup of the load and MMA warps, there are two of epilogue warps, and perhaps one of transform
  /// warps.
  SB_CONSTEVAL int consumers() const { return transforms() ? 3 : 2; }
  SB_CONSTEVAL int threads() const { return (1 + consumers()) * core::warpgroup_threads; }

  /// A stage holds 128 bytes of each row, as the tensor core gets it.
  static constexpr int steps = 128 / core::mma_step_bytes;
  SB_CONSTEVAL int block_k() const { return 128 / size_of(mma().a) * values_in(mma().a); }
  /// The rows of `b` that one block holds, and the tensor maps that they come from.
  SB_CONSTEVAL int b_rows() const { return gemm.block_n / pair_size; }
  SB_CONSTEVAL int b_maps() const { return gemm.gated() && !paired() ? 2 : 1; }

  SB_CONSTEVAL core::TileShape rows_of(DType type, int count) const {
    return {type, count, block_k() / values_in(type)};
  }
  SB_CONSTEVAL core::TileShape rows_of_b(DType type, int count) const {
    return gemm.b_transposed ? core::TileShape{type, block_k(), count} : rows_of(type, count);
  }
  SB_CONSTEVAL core::TileShape a_tile() const { return rows_of(mma().a, block_m); }
  SB_CONSTEVAL core::TileShape b_tile() const { return rows_of_b(mma().b, b_rows()); }
  /// What one tensor map loads.
  SB_CONSTEVAL core::TileShape a_load() const { return rows_of(gemm.a, block_m); }
  SB_CONSTEVAL core::TileShape b_load() const { return rows_of_b(gemm.b, b_rows() / b_maps()); }
  /// The scale tiles that each operand has in a stage. Both blocks of a pair hold all of b's.
  SB_CONSTEVAL int scale_tiles() const { return mma().step_scales() * steps / 4; }

  // A stage holds the tiles of `a` and `b`, the loaded form of any that are dequantized, and the scale tiles of each.
  SB_CONSTEVAL int b_offset() const { return a_tile().bytes(); }
  SB_CONSTEVAL int tiles_bytes() const { return b_offset() + b_tile().bytes(); }
  SB_CONSTEVAL int b_load_bytes() const { return b_maps() * b_load().bytes(); }
  SB_CONSTEVAL int b_load_offset() const { return dequantizes_b() ? tiles_bytes() : b_offset(); }
  SB_CONSTEVAL int a_load_offset() const { return dequantizes_a() ? b_load_offset() + b_load_bytes() : 0; }
  SB_CONSTEVAL int scales_offset() const {
    return b_load_offset() + b_load_bytes() + (dequantizes_a() ? a_load().bytes() : 0);
  }
  SB_CONSTEVAL int stage_bytes() const { return scales_offset() + 2 * scale_tiles() * core::scale_tile_bytes; }

  /// The epilogue warps hold their sums as Hopper's consumers of BF16 do, so they use the `Epilogue` of that `Config`.
  SB_CONSTEVAL gemm::Config epilogue() const {
    gemm::Config plain = gemm;
    plain.a = plain.b = DType::bf16;
    plain.a_blocks = plain.b_blocks = Format::plain;
    return plain;
  }

  SB_CONSTEVAL SharedLayout shared_with(int stages) const {
    const gemm::Config plain = epilogue();
    Allocator shared(stages * stage_bytes());
    return {.epilogue = {.staging = shared.take(plain.consumer_warps() * plain.warp_staging_bytes()),
                         .columns = shared.take(plain.consumers() * plain.columns_bytes())},
            .reply = shared.take(reply_bytes),
            .mailbox = shared.take(core::mailbox_bytes(sizeof(Tile))),
            .barriers = shared.take(8 * barrier_kinds * max_slots),
            .tmem_address = shared.take(4),
            .bytes = shared.end()};
  }
  /// The stages take what the rest leaves.
  SB_CONSTEVAL int stages() const {
    return lesser((1024 * gemm.shared_kib - shared_with(0).bytes) / stage_bytes(), max_slots);
  }
  SB_CONSTEVAL SharedLayout shared() const { return shared_with(stages()); }

  // TMEM holds the accumulator buffers, and then each stage's scales. Nothing orders a copy after earlier products, so
  // scales are overwritten only once their stage has been consumed.
  SB_CONSTEVAL int tmem_buffers() const { return promotes() && gemm.block_n <= 128 ? 4 : 2; }
  SB_CONSTEVAL int scales_column() const { return tmem_buffers() * gemm.block_n; }
  SB_CONSTEVAL int stage_columns() const { return 2 * scale_tiles() * core::scale_tile_columns; }
  SB_CONSTEVAL int tmem_columns() const {
    return core::allocated_columns(scales_column() + stages() * stage_columns());
  }

  SB_CONSTEVAL Protocol protocol() const {
    return {.stages = stages(),
            .tmem_buffers = tmem_buffers(),
            .part_stages = promotes() ? promotion_k / block_k() : 0,
            .load_bytes = a_load().bytes() + b_load_bytes(),
            .paired = paired(),
            .transforms = transforms()};
  }
};

struct Params {
  gemm::Params gemm;
  int launch_control;  // whether running clusters steal the work of those that have not started (CLC)
};

}  // namespace samebits::ops::gemm::sm100
