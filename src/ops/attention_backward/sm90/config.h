// What the host and the kernels of attention's backward pass share on Hopper.
#pragma once

#include "ops/attention_backward/common/config.h"

namespace samebits::ops::attention_backward::sm90 {

/// Offsets in shared memory.
struct SharedLayout {
  int resident, x, y, handover, lse, delta, items;
  int resident_barriers, x_barriers, y_barriers, handover_barriers, tail_barriers, bytes;
};

struct Config {
  DType dtype;
  Sweep sweep;
  bool softcap;
  u8 tile_rows;  // streamed at a time
  u16 x_dim;     // D and Dv, padded
  u16 y_dim;

  SB_KERNEL(attention_backward::sm90::attention_backward_sm90, "ops/attention_backward/sm90/sweep.cuh", dtype, sweep,
            softcap, tile_rows, x_dim, y_dim);

  using Operand = TensorMap;

  static constexpr int consumers = 2;  // warpgroups
  static constexpr int consumer_warps = consumers * core::warpgroup_warps;
  static constexpr int consumer_registers = 240;
  static constexpr int threads = (1 + consumers) * core::warpgroup_threads;
  static constexpr int most_stages = 6;
  static constexpr int handover_stages = 2;

  SB_CONSTEVAL bool keys_resident() const { return sweep != Sweep::dq; }
  SB_CONSTEVAL bool split() const { return sweep == Sweep::dk_dv_split; }
  /// The resident rows of a block.
  SB_CONSTEVAL int rows() const { return item_rows(sweep); }

  /// A warpgroup's resident tiles, and the streamed ones.
  SB_CONSTEVAL core::TileShape resident_x() const { return {dtype, core::warpgroup_rows, x_dim}; }
  SB_CONSTEVAL core::TileShape resident_y() const { return {dtype, core::warpgroup_rows, y_dim}; }
  SB_CONSTEVAL core::TileShape x_tile() const { return {dtype, tile_rows, x_dim}; }
  SB_CONSTEVAL core::TileShape y_tile() const { return {dtype, tile_rows, y_dim}; }
  /// In a split sweep the first warpgroup has only x resident, and the second only y.
  SB_CONSTEVAL int first_resident_bytes() const { return resident_x().bytes() + (split() ? 0 : resident_y().bytes()); }
  SB_CONSTEVAL int resident_bytes() const { return rows() * (x_dim + y_dim) * size_of(dtype); }
  /// A tile of FP32, which a split sweep hands over from the first warpgroup to the second.
  SB_CONSTEVAL int handover_bytes() const { return split() ? rows() * tile_rows * int{sizeof(float)} : 0; }
  /// Streamed queries bring their LSE along with x, and their δ with y.
  SB_CONSTEVAL int statistics_bytes() const { return keys_resident() ? tile_rows * int{sizeof(float)} : 0; }

  /// The rings share what is left. Where that allows only one more stage, it goes to x, which is in use for longer.
  SB_CONSTEVAL int y_stages() const {
    return lesser(ring_budget() / (x_tile().bytes() + y_tile().bytes() + 2 * statistics_bytes()), most_stages);
  }
  SB_CONSTEVAL int x_stages() const {
    const int left = ring_budget() - y_stages() * (y_tile().bytes() + statistics_bytes());
    return lesser(left / (x_tile().bytes() + statistics_bytes()), most_stages);
  }

  SB_CONSTEVAL SharedLayout shared() const {
    Allocator<int> memory;
    return {.resident = memory.take(resident_bytes(), 1024),
            .x = memory.take(x_stages() * x_tile().bytes(), 1024),
            .y = memory.take(y_stages() * y_tile().bytes(), 1024),
            .handover = memory.take(handover_stages * handover_bytes()),
            .lse = memory.take(x_stages() * statistics_bytes()),
            .delta = memory.take(y_stages() * statistics_bytes()),
            .items = memory.take(core::mailbox_bytes(sizeof(Item))),
            .resident_barriers = memory.take(consumers * core::ring_barrier_bytes(1)),
            .x_barriers = memory.take(core::ring_barrier_bytes(x_stages())),
            .y_barriers = memory.take(core::ring_barrier_bytes(y_stages())),
            .handover_barriers = memory.take(core::ring_barrier_bytes(handover_stages)),
            .tail_barriers = memory.take(2 * 8),
            .bytes = memory.end()};
  }

 private:
  /// A kilobyte holds the mailbox and the barriers.
  SB_CONSTEVAL int ring_budget() const {
    return 1024 * (core::default_shared_kib - 1) - resident_bytes() - handover_stages * handover_bytes();
  }
};

/// The maps are unset if either side has no rows.
using Params = SweepParams<Config::Operand>;

}  // namespace samebits::ops::attention_backward::sm90
