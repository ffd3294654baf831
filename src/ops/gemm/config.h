// What the GEMM's host code and its kernel share: the template argument, the shared-memory layout and the parameters.
#pragma once

#include "common/base.h"
#include "device/core/layout.h"
#include "device/core/order.h"

namespace samebits::ops::gemm {

struct Config {
  DType a;
  DType b;
  DType out;
  bool b_transposed;  // N is b's dense axis; 16-bit types only
  bool tma_store;     // the output's rows are aligned to 16 bytes
  u8 block_m;         // 64 rows for each consumer warpgroup
  u16 block_n;

  /// A stage holds 128 bytes of K, which in FP8 is also the stretch after which sums move to FP32.
  [[nodiscard]] constexpr int block_k() const { return 128 / size_of(a); }
  [[nodiscard]] constexpr int consumers() const { return block_m / core::warpgroup_rows; }
  [[nodiscard]] constexpr int consumer_warps() const { return consumers() * core::warpgroup_warps; }
  [[nodiscard]] constexpr int threads() const { return (consumers() + 1) * core::warpgroup_threads; }

  [[nodiscard]] constexpr core::TileShape a_tile() const { return {a, block_m, block_k()}; }
  [[nodiscard]] constexpr core::TileShape b_tile() const {
    return b_transposed ? core::TileShape{b, block_k(), block_n} : core::TileShape{b, block_n, block_k()};
  }
  /// One warp's part of the output tile.
  [[nodiscard]] constexpr core::TileShape out_rows() const { return {out, core::warp_rows, block_n}; }

  // Shared memory: the stages (a tile of a, then one of b), each warp's output staging, each warpgroup's copy of the
  // bias in FP32, and the barriers. The stages take what the rest leaves.
  static constexpr int max_stages = 16;
  static constexpr int warp_staging_bytes = 4096;
  [[nodiscard]] constexpr int stage_bytes() const { return a_tile().bytes() + b_tile().bytes(); }
  [[nodiscard]] constexpr int bias_bytes() const { return block_n * 4; }
  [[nodiscard]] constexpr int stages() const {
    const int rest =
        consumer_warps() * warp_staging_bytes + consumers() * bias_bytes() + core::ring_barrier_bytes(max_stages);
    return lesser((core::sm90_shared_bytes - rest) / stage_bytes(), max_stages);
  }
  [[nodiscard]] constexpr int staging_offset() const { return stages() * stage_bytes(); }
  [[nodiscard]] constexpr int bias_offset() const { return staging_offset() + consumer_warps() * warp_staging_bytes; }
  [[nodiscard]] constexpr int barrier_offset() const { return bias_offset() + consumers() * bias_bytes(); }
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
  TensorMap out;  // set only for `tma_store`
  View4 out_view;
  Schedule schedule;
  int k_blocks;
  float alpha;
  const float* a_scale;
  const float* b_scale;
  Vector bias;
};

}  // namespace samebits::ops::gemm
