// What the host and Blackwell's GEMM kernel share: the template argument, and the layouts of shared and tensor memory.
#pragma once

#include "device/core/descriptors.h"
#include "ops/gemm/common/config.h"
#include "ops/gemm/sm100/protocol.h"

namespace samebits::ops::gemm::sm100 {

/// A block's tile has a row for each lane of tensor memory.
inline constexpr int block_m = core::tensor_lanes;

struct Config {
  gemm::Config gemm;  // the features and the tile. Its layouts are Hopper's, and don't hold here.
  u16 pair_size = 1;  // 2: two blocks share each product, and hold half of b's tile each

  SB_CONSTEVAL bool paired() const { return pair_size == 2; }
  /// The tensor core applies one-byte scales itself, if both operands have the same format. Other quantized operands
  /// that Hopper decodes are decoded here too.
  SB_CONSTEVAL bool native() const { return scales_elements(gemm.a_blocks) && gemm.a_blocks == gemm.b_blocks; }
  SB_CONSTEVAL bool decodes_b() const { return gemm.decoded() && !native(); }
  SB_CONSTEVAL bool decodes_a() const { return gemm.decodes_a() && !native(); }
  SB_CONSTEVAL bool prepared() const { return gemm.decoded(); }
  SB_CONSTEVAL bool promotes() const { return prepared() ? scales_partial_sums(gemm.b_blocks) : is_fp8(gemm.a); }

  SB_CONSTEVAL core::Mma mma() const {
    using enum core::MmaKind;
    const DType a = decodes_b() ? gemm.multiplied() : gemm.a;
    const core::MmaKind scaled = gemm.a_blocks == Format::mxfp8 ? mxf8 : gemm.a_blocks == Format::mxfp4 ? mxf4 : nvf4;
    const core::MmaKind plain = is_fp8(a) ? f8 : f16;
    return {.kind = native() ? scaled : plain,
            .a = a,
            .b = decodes_b() ? a : gemm.b,
            .m = block_m * pair_size,
            .n = gemm.block_n,
            .b_transposed = gemm.b_transposed};
  }

  /// Warpgroups: the loader's and the multiplier's, two of finishers, and perhaps one of preparers.
  SB_CONSTEVAL int consumers() const { return prepared() ? 3 : 2; }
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
  /// Of each operand, in a stage. Both blocks of a pair hold all of b's.
  SB_CONSTEVAL int scale_tiles() const { return mma().step_scales() * steps / 4; }

  // A stage: the tiles of `a` and `b`, those that are decoded as they were loaded, and the scale tiles of each.
  SB_CONSTEVAL int b_offset() const { return a_tile().bytes(); }
  SB_CONSTEVAL int tiles_bytes() const { return b_offset() + b_tile().bytes(); }
  SB_CONSTEVAL int b_load_bytes() const { return b_maps() * b_load().bytes(); }
  SB_CONSTEVAL int b_load_offset() const { return decodes_b() ? tiles_bytes() : b_offset(); }
  SB_CONSTEVAL int a_load_offset() const { return decodes_a() ? b_load_offset() + b_load_bytes() : 0; }
  SB_CONSTEVAL int scales_offset() const {
    return b_load_offset() + b_load_bytes() + (decodes_a() ? a_load().bytes() : 0);
  }
  SB_CONSTEVAL int stage_bytes() const { return scales_offset() + 2 * scale_tiles() * core::scale_tile_bytes; }

  /// The finishers hold sums as Hopper's consumers of plain operands do, so they run the epilogue of this kernel.
  SB_CONSTEVAL gemm::Config epilogue() const {
    gemm::Config plain = gemm;
    plain.a = plain.b = DType::bf16;
    plain.a_blocks = plain.b_blocks = Format::plain;
    return plain;
  }

  // Shared memory: the stages, the epilogue's part, launch control's reply, the mail, the barriers, and the address of
  // the tensor memory.
  static constexpr int tail_bytes = reply_bytes + core::mailbox_bytes(sizeof(Tile)) + 8 * barrier_kinds * max_slots + 4;
  SB_CONSTEVAL int epilogue_bytes() const { return epilogue().mailbox_offset() - epilogue().staging_offset(); }
  SB_CONSTEVAL int stages() const {
    return lesser((core::sm100_shared_bytes - epilogue_bytes() - tail_bytes) / stage_bytes(), max_slots);
  }
  SB_CONSTEVAL int epilogue_offset() const { return stages() * stage_bytes(); }
  SB_CONSTEVAL int reply_offset() const { return epilogue_offset() + epilogue_bytes(); }
  SB_CONSTEVAL int mailbox_offset() const { return reply_offset() + reply_bytes; }
  SB_CONSTEVAL int barrier_offset() const { return mailbox_offset() + core::mailbox_bytes(sizeof(Tile)); }
  SB_CONSTEVAL int tensor_address_offset() const { return shared_bytes() - 4; }
  SB_CONSTEVAL int shared_bytes() const { return reply_offset() + tail_bytes; }

  // Tensor memory: the buffers of sums, and then each stage's scales. Nothing orders a copy after earlier products, so
  // scales are overwritten only once their stage has been consumed.
  SB_CONSTEVAL int sum_buffers() const { return promotes() && gemm.block_n <= 128 ? 4 : 2; }
  SB_CONSTEVAL int scales_column() const { return sum_buffers() * gemm.block_n; }
  SB_CONSTEVAL int stage_columns() const { return 2 * scale_tiles() * core::scale_tile_columns; }
  SB_CONSTEVAL int tensor_columns() const {
    return core::allocated_columns(scales_column() + stages() * stage_columns());
  }

  SB_CONSTEVAL Protocol protocol() const {
    return {.stages = stages(),
            .sum_buffers = sum_buffers(),
            .part_stages = promotes() ? promotion_k / block_k() : 0,
            .load_bytes = a_load().bytes() + b_load_bytes(),
            .paired = paired(),
            .prepared = prepared()};
  }
};

struct Params {
  gemm::Params gemm;
  int launch_control;  // clusters take over those that have not started
};

}  // namespace samebits::ops::gemm::sm100
