// What the GEMM's host code and its kernel share: the template argument, the shared-memory layout and the parameters.
#pragma once

#include "common/base.h"
#include "device/core/layout.h"
#include "device/core/order.h"
#include "ops/gemm/spec.h"
#include "samebits/activation.h"

namespace samebits::ops::gemm {

struct Config {
  DType a;
  DType b;
  DType out;
  bool b_transposed = false;  // N is b's dense axis; 16-bit types only
  bool aligned = true;        // the rows of the output, and of any residual, are aligned to 16 bytes
  bool block_scales = false;  // of either operand
  bool row_scales = false;
  ActivationKind activation = ActivationKind::none;
  bool has_residual = false;
  DType residual = DType::f32;
  u16 block_m = 0;  // 64 rows for each consumer warpgroup
  u16 block_n = 0;  // under a gated activation, the gates' columns and then as many of the up values'

  bool operator==(const Config&) const = default;

  [[nodiscard]] constexpr bool gated() const { return is_gated(activation); }
  [[nodiscard]] constexpr int out_columns() const { return gated() ? block_n / 2 : block_n; }

  /// A stage holds 128 bytes of K, which in FP8 is also the stretch after which sums move to FP32.
  [[nodiscard]] constexpr int block_k() const { return 128 / size_of(a); }
  [[nodiscard]] constexpr int consumers() const { return block_m / core::warpgroup_rows; }
  [[nodiscard]] constexpr int consumer_warps() const { return consumers() * core::warpgroup_warps; }
  [[nodiscard]] constexpr int threads() const { return (consumers() + 1) * core::warpgroup_threads; }

  [[nodiscard]] constexpr core::TileShape a_tile() const { return {a, block_m, block_k()}; }
  [[nodiscard]] constexpr core::TileShape b_tile() const { return b_columns(block_n); }
  /// What one tensor map loads: all of b's tile, or a gated one's half.
  [[nodiscard]] constexpr core::TileShape b_load() const { return b_columns(out_columns()); }
  [[nodiscard]] constexpr core::TileShape b_columns(int count) const {
    return b_transposed ? core::TileShape{b, block_k(), count} : core::TileShape{b, count, block_k()};
  }
  /// One warp's part of the output tile.
  [[nodiscard]] constexpr core::TileShape out_rows() const { return {out, core::warp_rows, out_columns()}; }

  // Shared memory: the stages (a tile of a, then one of b), each warp's output staging, each warpgroup's copy of the
  // columns' bias and scales, each stage's block scales, and the barriers. The stages take what the rest leaves.
  static constexpr int max_stages = 16;
  [[nodiscard]] constexpr int stage_bytes() const { return a_tile().bytes() + b_tile().bytes(); }
  [[nodiscard]] constexpr int warp_staging_bytes() const { return block_scales || row_scales ? 2048 : 4096; }
  [[nodiscard]] constexpr int columns_bytes() const { return block_n * (row_scales ? 8 : 4); }
  /// One for each row of a, and then one for each half of b's tile.
  [[nodiscard]] constexpr int stage_scale_bytes() const { return block_scales ? (block_m + 2) * 4 : 0; }
  [[nodiscard]] constexpr int stages() const {
    const int rest =
        consumer_warps() * warp_staging_bytes() + consumers() * columns_bytes() + core::ring_barrier_bytes(max_stages);
    return lesser((core::sm90_shared_bytes - rest) / (stage_bytes() + stage_scale_bytes()), max_stages);
  }
  [[nodiscard]] constexpr int staging_offset() const { return stages() * stage_bytes(); }
  [[nodiscard]] constexpr int columns_offset() const {
    return staging_offset() + consumer_warps() * warp_staging_bytes();
  }
  [[nodiscard]] constexpr int scales_offset() const { return columns_offset() + consumers() * columns_bytes(); }
  [[nodiscard]] constexpr int barrier_offset() const { return scales_offset() + stages() * stage_scale_bytes(); }
  [[nodiscard]] constexpr int shared_bytes() const { return barrier_offset() + core::ring_barrier_bytes(stages()); }
};

/// A block's tile: the two batch indices, and the tile's place along M and N.
struct TileIndex {
  int outer;
  int inner;
  int m;
  int n;
};

/// Cuts the output into items, one tile for each block of a cluster. Ranks run along M first.
struct Schedule {
  int items = 0;
  int cluster_m = 1;  // 1 or 2
  int cluster_n = 1;
  core::Divisor items_per_matrix;
  core::Divisor inner_batch;
  core::BandOrder order;

  [[nodiscard]] constexpr int place_m(int rank) const { return rank & (cluster_m - 1); }
  [[nodiscard]] constexpr int place_n(int rank) const { return rank >> (cluster_m - 1); }

  /// A cluster's spare block gets a tile outside the output: it loads zeros and its share for others, and stores
  /// nothing.
  [[nodiscard]] constexpr TileIndex tile(int item, int rank) const {
    const int matrix = items_per_matrix.quotient(item);
    const core::Cell cell = order[items_per_matrix.remainder(item)];
    return {inner_batch.quotient(matrix), inner_batch.remainder(matrix), cell.row * cluster_m + place_m(rank),
            cell.column * cluster_n + place_n(rank)};
  }
};

struct Params {
  TensorMap a;  // unset if K is 0
  TensorMap b;
  TensorMap up;   // set only if `gated`
  TensorMap out;  // and only if `aligned`
  View4 out_view;
  Schedule schedule;
  int k_blocks;
  int a_rows;  // that are loaded. The rest of a's tile keeps whatever it held, and gives sums that nobody stores.
  float alpha;
  Scales a_scale;
  Scales b_scale;
  Vector bias;
  Activation activation;
  Scales up_scale;
  Vector up_bias;
  View4 residual;
};

}  // namespace samebits::ops::gemm
