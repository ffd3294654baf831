// What attention's host code and its kernels share: template arguments, the shared-memory layout and the parameters.
#pragma once

#include "common/base.h"
#include "device/core/layout.h"
#include "device/core/order.h"
#include "ops/attention/spec.h"

namespace samebits::ops::attention {

/// One block's share of an item.
struct alignas(16) Work {
  int batch;  // negative: there is no more work
  int first_head;
  int kv_head;
  int first_token;
  Sequence sequence;
  Range tiles;  // the whole cluster's
};

struct Config {
  DType q;
  DType k;
  DType v;
  DType out;
  bool lse;
  bool tma_store;  // the output's rows are aligned to 16 bytes
  u16 head_dim;    // 64 or 128; the TMA unit fills narrower rows with zeros

  static constexpr int consumers = 2;
  static constexpr int consumer_warps = consumers * core::warpgroup_warps;
  static constexpr int threads = (consumers + 1) * core::warpgroup_threads;
  static constexpr int block_rows = consumers * core::warpgroup_rows;

  [[nodiscard]] constexpr bool fp8() const { return is_fp8(q); }
  /// The type that probabilities are rounded to.
  [[nodiscard]] constexpr DType p() const { return fp8() ? DType::e4m3 : v; }

  [[nodiscard]] constexpr core::TileShape q_tile() const { return {q, block_rows, head_dim}; }
  [[nodiscard]] constexpr core::TileShape k_tile() const { return {k, key_tile, head_dim}; }
  /// An FP8 tensor core takes V only with its keys dense, so V is transposed beforehand. Eight rows of ones follow it,
  /// which make the product deliver each row's sum of probabilities too.
  [[nodiscard]] constexpr core::TileShape v_tile() const {
    return fp8() ? core::TileShape{v, head_dim + 8, key_tile} : core::TileShape{v, key_tile, head_dim};
  }
  /// The part of a V tile that is loaded.
  [[nodiscard]] constexpr int v_bytes() const { return key_tile * head_dim * size_of(v); }
  /// One warp's part of the output.
  [[nodiscard]] constexpr core::TileShape out_rows() const { return {out, core::warp_rows, head_dim}; }

  // Shared memory: Q, the K stages, the V stages, each warp's sum over finished segments (which in the end stages its
  // output), the mailbox for work, and the barriers.
  [[nodiscard]] constexpr int stages() const { return k_tile().row_bytes() > 128 ? 2 : 4; }
  [[nodiscard]] constexpr int warp_fold_bytes() const { return core::warp_rows * head_dim * 4; }
  [[nodiscard]] constexpr int k_offset() const { return q_tile().bytes(); }
  [[nodiscard]] constexpr int v_offset() const { return k_offset() + stages() * k_tile().bytes(); }
  [[nodiscard]] constexpr int fold_offset() const { return v_offset() + stages() * v_tile().bytes(); }
  [[nodiscard]] constexpr int mailbox_offset() const { return fold_offset() + consumer_warps * warp_fold_bytes(); }
  [[nodiscard]] constexpr int q_barriers() const { return mailbox_offset() + core::mailbox_bytes(sizeof(Work)); }
  [[nodiscard]] constexpr int k_barriers() const { return q_barriers() + core::ring_barrier_bytes(1); }
  [[nodiscard]] constexpr int v_barriers() const { return k_barriers() + core::ring_barrier_bytes(stages()); }
  [[nodiscard]] constexpr int scrub_barrier() const { return v_barriers() + core::ring_barrier_bytes(stages()); }
  [[nodiscard]] constexpr int shared_bytes() const { return scrub_barrier() + 8; }
};

/// Cuts the queries into items: a run of tokens, for a pack of heads that share a KV head. The blocks of a cluster take
/// consecutive tokens. A tile's row r is token r >> pack_log2 and, within the pack, head r & (pack − 1).
struct Schedule {
  int items = 0;
  int pack_log2 = 0;
  core::Divisor packs_per_batch;
  core::Divisor heads_per_kv_head;
  core::BandOrder order;  // rows are packs, and columns runs of tokens; under a causal mask, column 0 costs least

  [[nodiscard]] constexpr int tokens_in(int rows) const { return rows >> pack_log2; }

  [[nodiscard]] constexpr Work work(const Sequences& sequences, int item, int cluster, int rank) const {
    const core::Cell cell = order[item];
    const int batch = packs_per_batch.quotient(cell.row);
    const int first_head = packs_per_batch.remainder(cell.row) << pack_log2;
    const int tokens = tokens_in(Config::block_rows);
    const int first = cell.column * cluster * tokens;
    const Sequence sequence = sequences[batch];
    return {.batch = batch,
            .first_head = first_head,
            .kv_head = heads_per_kv_head.quotient(first_head),
            .first_token = first + rank * tokens,
            .sequence = sequence,
            .tiles = tiles_of_keys(sequence.visible_to_any({first, first + cluster * tokens}))};
  }
};

/// An FP8 V, transposed a tile at a time into the very bytes that shared memory is to hold.
struct TransposedV {
  u8* data = nullptr;
  int kv_heads = 0;
  int tiles_per_head = 0;

  [[nodiscard]] constexpr u8* tile(int batch, int kv_head, const Sequence& sequence, int tile, int bytes) const {
    const i64 index = (i64{batch} * kv_heads + kv_head) * tiles_per_head + tile - sequence.keys.begin / key_tile;
    return data + index * bytes;
  }
};

struct Params {
  TensorMap q;  // the inputs' maps are unset if there are no keys
  TensorMap k;
  TensorMap v;    // 16-bit types only
  TensorMap out;  // set only for `tma_store`
  TransposedV transposed_v;
  View4 out_view;
  View4 lse;
  Sequences sequences;
  Schedule schedule;
  Vector sinks;
  float scale;
  float out_scale;
  const float* q_scale;
  const float* k_scale;
  const float* v_scale;
  const float* out_scale_on_device;
  float* amax;
};

struct TransposeConfig {
  int head_dim;

  /// A thread moves 16 keys by 8 columns.
  [[nodiscard]] constexpr int threads() const { return key_tile / 16 * head_dim / 8; }
};

struct TransposeParams {
  View4 v;
  bool aligned;  // rows can be read 8 bytes at a time
  Sequences sequences;
  TransposedV out;
};

}  // namespace samebits::ops::attention
