// What attention's host code and its kernels share: template arguments, the shared-memory layout and the parameters.
#pragma once

#include "common/base.h"
#include "device/core/layout.h"
#include "ops/attention/common/schedule.h"
#include "ops/attention/spec.h"

namespace samebits::ops::attention {

struct Config {
  DType q;
  DType k;
  DType v;
  DType out;
  bool lse;
  bool softcap;
  bool head_scales;  // q has a scale for each head, so the softmax's scale differs within a warp
  bool paged;        // K and V come through the page loader, and FP8 is converted in the kernel; else as whole tiles
  u16 consumers;     // warpgroups, with 64 query rows each
  u16 qk_dim;        // a multiple of 32. Narrower rows are filled with zeros.
  u16 v_dim;         // 64, 128 or 256

  SB_CONSTEVAL int block_rows() const { return consumers * core::warpgroup_rows; }
  SB_CONSTEVAL int consumer_warps() const { return consumers * core::warpgroup_warps; }
  SB_CONSTEVAL int threads() const { return (consumers + 1) * core::warpgroup_threads; }

  SB_CONSTEVAL bool fp8() const { return is_fp8(q); }
  /// FP8 keys and values are widened for a 16-bit q.
  SB_CONSTEVAL bool widens() const { return !fp8() && is_fp8(k); }
  SB_CONSTEVAL DType p() const { return weight_type(q, v); }
  SB_CONSTEVAL bool wide() const { return qk_dim > 128 || v_dim > 128; }

  /// One warpgroup takes nearly as long over a narrow FP8 tile as the memory does, so an SM runs two such blocks.
  SB_CONSTEVAL int blocks_per_sm() const { return decodes() && fp8() && !wide() ? 2 : 1; }
  /// Whether a warpgroup has the registers to hold the next tile's scores during this tile's product with V.
  SB_CONSTEVAL bool overlaps() const { return !fp8() && !wide() && !widens(); }
  /// Whether it has them for Q too, which halves what the scores' product reads of shared memory.
  SB_CONSTEVAL bool holds_q() const { return overlaps() && (decodes() || (consumers == 2 && !paged)); }
  SB_CONSTEVAL int consumer_registers() const {
    if (blocks_per_sm() == 2) return 184;
    return consumers == 3 ? 160 : fp8() && wide() && !paged ? 240 : wide() || holds_q() ? 232 : 216;
  }
  /// An FP8 V that comes as whole tiles was transposed beforehand, which only a dense batch's is.
  SB_CONSTEVAL bool transposes_v() const { return fp8() && !paged; }
  /// A decode step has too few rows for a second warpgroup, and is so short that a launch to plan it counts.
  SB_CONSTEVAL bool decodes() const { return consumers == 1; }
  SB_CONSTEVAL bool plans_in_lanes() const { return decodes(); }
  SB_CONSTEVAL bool takes_queue() const { return consumers <= queue_consumers && !transposes_v(); }

  SB_CONSTEVAL bool converts_v() const { return paged && is_fp8(v); }
  /// The producer's warps beside the dispatcher. Those that don't load convert.
  SB_CONSTEVAL int moving_warps() const { return converts_v() ? 3 : paged ? 2 : 1; }

  // A tile of K or V passes through shared memory in stages. A stage is all of a narrow tile, and 128 bytes of each of
  // a wide tile's rows.
  SB_CONSTEVAL int k_columns() const { return wide() ? 128 / size_of(q) : qk_dim <= 64 ? 64 : 128; }
  SB_CONSTEVAL int v_columns() const { return wide() ? 128 / size_of(q) : v_dim; }
  SB_CONSTEVAL int k_parts() const { return ceil_div<int>(qk_dim, k_columns()); }
  SB_CONSTEVAL int v_parts() const { return v_dim / v_columns(); }

  SB_CONSTEVAL core::TileShape q_tile() const { return {q, block_rows(), k_parts() * k_columns()}; }
  SB_CONSTEVAL core::TileShape k_stage() const { return {widens() ? q : k, key_tile, k_columns()}; }
  /// An FP8 tensor core takes V only with its keys dense, so V is transposed. Eight rows of ones follow it, which make
  /// the product deliver each row's sum of weights too.
  SB_CONSTEVAL core::TileShape v_stage() const {
    return fp8() ? core::TileShape{v, v_columns() + 8, key_tile} : core::TileShape{p(), key_tile, v_columns()};
  }
  /// The part of a V stage that is loaded.
  SB_CONSTEVAL int v_bytes() const { return key_tile * v_columns() * size_of(q); }
  /// One warp's part of the output.
  SB_CONSTEVAL core::TileShape out_rows() const { return {out, core::warp_rows, v_dim}; }

  /// A stage's worth of K and V as they lie in memory. If that must be converted, it lands in the inbox.
  SB_CONSTEVAL core::TileShape stored_k() const { return {k, key_tile, k_columns()}; }
  SB_CONSTEVAL core::TileShape stored_v() const { return {v, key_tile, v_columns()}; }
  SB_CONSTEVAL int inbox_stage_bytes() const { return key_tile * greater(k_columns(), v_columns()); }
  SB_CONSTEVAL int inbox_stages() const {
    return converts_v() ? (blocks_per_sm() == 2 ? 32 : 48) * 1024 / inbox_stage_bytes() : 0;
  }
  static constexpr int box_rows = 16;  // of the page loader's TMA boxes

  /// A thread's sums over finished segments that have room in shared memory. The others live in the workspace, and so
  /// in L2, which takes far longer. Whole tiles need stages for one tile each of K and V; decoding needs more.
  SB_CONSTEVAL int shared_sums() const {
    constexpr int least = 16;
    if (blocks_per_sm() == 2) return 2 * least;
    if (!wide() && !widens()) return v_dim / 2;
    if (paged || decodes()) return least;
    const int stages = greater(greater(k_parts(), v_parts()), 2) * (k_stage().bytes() + v_stage().bytes());
    const int room = (usable_bytes() - q_tile().bytes() - stages) / (consumers * core::warpgroup_threads * 4);
    return clamped(room / least * least, least, v_dim / 2);
  }
  SB_CONSTEVAL bool folds_in_shared() const { return shared_sums() == v_dim / 2; }
  /// A warp's part of the workspace, where the rows' totals follow the sums.
  SB_CONSTEVAL int warp_fold_bytes() const {
    return folds_in_shared() ? 0 : core::warp_threads * (v_dim / 2 - shared_sums() + 8) * 4;
  }
  /// A warp's own memory holds its shared sums, and in the end stages the output.
  SB_CONSTEVAL int warp_bytes() const { return core::warp_threads * shared_sums() * 4; }

  // Shared memory: Q, each consumer warp's own, the inbox, the K stages, the V stages, the mailbox for work, and the
  // barriers. The stages take what the rest leaves.
  SB_CONSTEVAL int shared_budget() const { return (core::sm90_shared_bytes + 1024) / blocks_per_sm() - 1024; }
  SB_CONSTEVAL int usable_bytes() const { return shared_budget() - 1024; }
  SB_CONSTEVAL int warps_offset() const { return q_tile().bytes(); }
  SB_CONSTEVAL int inbox_offset() const { return warps_offset() + consumer_warps() * warp_bytes(); }
  SB_CONSTEVAL int k_offset() const { return inbox_offset() + inbox_stages() * inbox_stage_bytes(); }
  SB_CONSTEVAL int stage_room() const { return usable_bytes() - k_offset(); }
  SB_CONSTEVAL int max_stages() const { return wide() ? 6 : 4; }
  SB_CONSTEVAL int v_stages() const {
    return clamped(stage_room() / (k_stage().bytes() + v_stage().bytes()), 2 / blocks_per_sm(), max_stages());
  }
  SB_CONSTEVAL int k_stages() const {
    return clamped((stage_room() - v_stages() * v_stage().bytes()) / k_stage().bytes(), 2, max_stages());
  }
  SB_CONSTEVAL int v_offset() const { return k_offset() + k_stages() * k_stage().bytes(); }
  SB_CONSTEVAL int mailbox_offset() const { return v_offset() + v_stages() * v_stage().bytes(); }
  SB_CONSTEVAL int guess_offset() const { return mailbox_offset() + core::mailbox_bytes(sizeof(Work)); }
  SB_CONSTEVAL int q_barriers() const { return guess_offset() + core::mailbox_bytes(sizeof(Work), 1); }
  SB_CONSTEVAL int k_barriers() const { return q_barriers() + core::ring_barrier_bytes(1); }
  SB_CONSTEVAL int v_barriers() const { return k_barriers() + core::ring_barrier_bytes(k_stages()); }
  SB_CONSTEVAL int inbox_barriers() const { return v_barriers() + core::ring_barrier_bytes(v_stages()); }
  SB_CONSTEVAL int scrub_barrier() const { return inbox_barriers() + core::ring_barrier_bytes(inbox_stages()); }
  SB_CONSTEVAL int ask_barrier() const { return scrub_barrier() + 8; }
  SB_CONSTEVAL int shared_bytes() const { return ask_barrier() + 8; }
};

/// An FP8 V, transposed a stage at a time into the very bytes that shared memory is to hold.
struct TransposedV {
  u8* data = nullptr;
  int kv_heads = 0;
  int tiles_per_head = 0;

  [[nodiscard]] constexpr u8* tile(int batch, int kv_head, const Sequence& sequence, int tile, int bytes) const {
    const i64 index = (i64{batch} * kv_heads + kv_head) * tiles_per_head + tile - sequence.keys.begin / key_tile;
    return data + index * bytes;
  }
};

/// Where pieces wait for `combine`. A slot holds a row's sums, and then its totals.
struct Slots {
  float* data = nullptr;
  int v_dim = 0;
  int count = 0;

  [[nodiscard]] constexpr int floats() const { return v_dim + 4; }
  constexpr float* operator[](int slot) const { return data + i64{slot} * floats(); }
};

/// What turns a row's sums into results, and where those go.
struct Results {
  View4 out;
  View4 lse;  // null if it is not wanted
  Vector sinks;
  Vector v_scale;
  float out_scale;
  const float* out_scale_on_device;
  float* amax;
};

struct Params {
  TensorMap q;         // the inputs' maps are unset if there are no keys
  TensorMap q_padded;  // set only if padded packs differ
  TensorMap k;
  TensorMap v;     // unset if V was transposed
  TensorMap out;   // set only for `tma_store`
  bool tma_store;  // the output's rows are aligned to 16 bytes
  View4 k_view;
  View4 v_view;
  Pages pages;
  TransposedV transposed_v;
  Sequences sequences;
  Heads heads;
  Grid grid;  // without items if the call is queued
  Queue queue;
  Slots slots;
  float* fold;
  int early_tiles;   // that a block brings to L2 before the previous kernel has ended
  int loader_warps;  // 1, or one each for K and V
  float scale;
  float softcap;
  Vector q_scale;
  Vector k_scale;
  Results results;
  BlockScales block_scales;  // only on Blackwell
};

struct TransposeConfig {
  int v_dim;

  /// A thread moves 16 keys by 8 columns.
  SB_CONSTEVAL int threads() const { return key_tile / 16 * v_dim / 8; }
};

struct TransposeParams {
  View4 v;
  bool aligned;  // rows can be read 8 bytes at a time
  Sequences sequences;
  TransposedV out;
};

struct QueueConfig {
  int threads = 256;  // also the sequences that are sorted together
};

struct QueueParams {
  Planner planner;
  Queue queue;
};

struct CombineConfig {
  DType out;
  bool fp8;
  u16 v_dim;

  static constexpr int threads = 128;
  static constexpr int blocks_per_sm = 4;
  static constexpr int warp_columns = 2 * core::warp_threads;
};

struct CombineParams {
  Sequences sequences;
  Heads heads;
  Queue queue;
  Slots slots;
  Results results;
};

}  // namespace samebits::ops::attention
