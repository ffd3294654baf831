// The template argument of Blackwell's attention kernel, and its layouts of shared memory and TMEM.
#pragma once

#include "device/core/descriptors.h"
#include "ops/attention/common/config.h"

namespace samebits::ops::attention::sm100 {

/// Offsets in shared memory. Q comes first.
struct SharedLayout {
  int k;
  int v;
  int ones;
  int scales;
  int fold;  // each row's sum over finished segments
  int stats;
  int mailbox;
  int q_barriers;
  int k_barriers;
  int v_barriers;
  int scores_barriers;
  int weights_barriers;
  int stats_barriers;
  int product_barriers;
  int masked_v_barrier;
  int claim_barrier;
  int tmem_address;  // where TMEM was allocated
  int bytes;
};

struct Config {
  DType q;
  DType k;
  DType v;  // BF16 under an FP8 q means that q and k are MXFP8
  DType out;
  bool softcap;
  bool fused_row_max;     // a load from TMEM can deliver its row's maximum too
  u16 qk_dim;             // a multiple of 32. Narrower rows are filled with zeros.
  u8 v_dim;               // 64 or 128
  bool double_k = false;  // each MMA of FP8 takes two steps
  u16 shared_kib = core::default_shared_kib;

  SB_KERNEL(attention::sm100::attention_sm100, "ops/attention/sm100/attention.cuh", q, k, v, out, softcap,
            fused_row_max, qk_dim, v_dim, double_k, shared_kib);

  static constexpr int max_dim = 128;
  static constexpr int row_warps = core::warpgroup_warps;
  static constexpr int threads = 3 * core::warpgroup_threads;
  static_assert(block_rows == core::tmem_lanes && block_rows == row_warps * core::warp_threads);

  /// Whether the weights are FP8.
  SB_CONSTEVAL bool fp8() const { return is_fp8(v); }
  SB_CONSTEVAL DType p() const { return fp8() ? DType::e4m3 : v; }
  SB_CONSTEVAL bool block_scaled() const { return is_fp8(q) && !fp8(); }
  /// The scheduler, load and MMA warps, and perhaps one that copies block scales.
  SB_CONSTEVAL int producer_warps() const { return block_scaled() ? 4 : 3; }

  // `Scheduler` and `TileLoader` ask these. A stage is a whole tile, and the tensor core reads V as it lies.
  static constexpr bool takes_queue() { return true; }
  static constexpr bool plans_in_lanes() { return true; }
  static constexpr bool overlaps() { return true; }
  static constexpr bool transposes_v() { return false; }
  static constexpr int k_parts() { return 1; }
  static constexpr int v_parts() { return 1; }
  SB_CONSTEVAL int k_columns() const { return qk_dim <= 64 ? 64 : 128; }
  SB_CONSTEVAL int v_columns() const { return v_dim; }
  SB_CONSTEVAL int v_bytes() const { return v_stage().bytes(); }

  SB_CONSTEVAL core::TileShape q_tile() const { return {q, block_rows, k_columns()}; }
  SB_CONSTEVAL core::TileShape k_stage() const { return {k, key_tile, k_columns()}; }
  SB_CONSTEVAL core::TileShape v_stage() const { return {v, key_tile, v_dim}; }
  /// FP8 weights are also multiplied by a tile of ones, which delivers their sum as the tensor core saw them.
  SB_CONSTEVAL core::TileShape ones() const { return {DType::e4m3, fp8() ? 16 : 0, key_tile}; }

  SB_CONSTEVAL core::MmaKind kind() const { return fp8() ? core::MmaKind::f8 : core::MmaKind::f16; }
  SB_CONSTEVAL core::Mma times_keys() const {
    return {block_scaled() ? core::MmaKind::mxf8 : kind(), q, k, block_rows, key_tile, false, false, double_k};
  }
  SB_CONSTEVAL core::Mma times_values() const {
    return {kind(), p(), v, block_rows, v_dim, false, true, double_k && fp8()};
  }
  SB_CONSTEVAL core::Mma times_ones() const {
    return {kind(), p(), ones().dtype, block_rows, ones().rows, false, false, double_k};
  }
  /// After an odd count, an MMA of two steps reads the tiles' next columns, which are zeros.
  SB_CONSTEVAL int key_steps() const { return qk_dim * size_of(q) / core::mma_step_bytes; }
  SB_CONSTEVAL int value_steps() const { return key_tile * size_of(v) / core::mma_step_bytes; }

  // TMEM has a row in each lane. It holds two tiles of scores, one tile's product with V, the weights, and the product
  // with the ones or else the block scales, which take the place of the second tile of weights. Nothing shares a
  // column, so no order between two products is relied on.
  static constexpr int row_stages = 2;
  static constexpr int product_column = row_stages * key_tile;
  static constexpr int weights_column = product_column + max_dim;
  SB_CONSTEVAL int weight_columns() const { return key_tile * size_of(p()) / 4; }
  SB_CONSTEVAL int weight_stages() const { return block_scaled() ? 1 : row_stages; }
  SB_CONSTEVAL int ones_column() const { return weights_column + weight_stages() * weight_columns(); }
  SB_CONSTEVAL int scales_column() const { return ones_column() + ones().rows; }
  SB_CONSTEVAL int columns() const { return scales_column() + scale_tiles() * core::scale_tile_columns; }

  /// Q and each stage of K have a tile of block scales of their own, in both memories, which goes with them.
  SB_CONSTEVAL int scale_tiles() const { return block_scaled() ? 1 + stages() : 0; }
  static constexpr int q_scales = 0;
  static constexpr int k_scales(int stage) { return 1 + stage; }

  /// With each tile's weights go the softmax's stats for each row: its reference, and the sum of those weights.
  static constexpr int stat_bytes = 8;
  static constexpr int stats_stage_bytes = block_rows * stat_bytes;

  SB_CONSTEVAL int stages() const { return fp8() || (qk_dim <= 64 && v_dim == 64) ? 4 : 2; }
  SB_CONSTEVAL SharedLayout shared() const {
    Allocator shared(q_tile().bytes());
    return {.k = shared.take(stages() * k_stage().bytes()),
            .v = shared.take(stages() * v_stage().bytes()),
            .ones = shared.take(ones().bytes()),
            .scales = shared.take(scale_tiles() * core::scale_tile_bytes),
            .fold = shared.take(block_rows * v_dim * 4),
            .stats = shared.take(row_stages * stats_stage_bytes),
            .mailbox = shared.take(core::mailbox_bytes(sizeof(Work))),
            .q_barriers = shared.take(core::ring_barrier_bytes(1)),
            .k_barriers = shared.take(core::ring_barrier_bytes(stages())),
            .v_barriers = shared.take(core::ring_barrier_bytes(stages())),
            .scores_barriers = shared.take(core::ring_barrier_bytes(row_stages)),
            .weights_barriers = shared.take(core::ring_barrier_bytes(weight_stages())),
            .stats_barriers = shared.take(core::ring_barrier_bytes(row_stages)),
            .product_barriers = shared.take(core::ring_barrier_bytes(1)),
            .masked_v_barrier = shared.take(8),
            .claim_barrier = shared.take(8),
            .tmem_address = shared.take(4),
            .bytes = shared.end()};
  }
};

/// Where a tile of block scales lies in shared memory.
template <Config C>
constexpr int scale_tile_offset(int tile) {
  return C.shared().scales + tile * core::scale_tile_bytes;
}

}  // namespace samebits::ops::attention::sm100
