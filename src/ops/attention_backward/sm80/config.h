// What the host and the portable kernels of attention's backward pass share.
#pragma once

#include "ops/attention_backward/common/config.h"

namespace samebits::ops::attention_backward::sm80 {

/// The resident operands that each warp *holds* in registers. It reads the others from shared memory at every step.
enum class Held : u8 { none, x, both };

/// Offsets in shared memory. Held operands pass through it before the others and the stages are in use.
struct SharedLayout {
  int resident_x, resident_y, x, y, lse, delta, items, bytes;
};

struct Config {
  DType dtype;
  Sweep sweep;
  bool softcap;
  Held held;
  u8 tile_rows;  // streamed at a time. They divide a span.
  u8 span_rows;
  u16 x_dim;  // D and Dv, padded
  u16 y_dim;
  u16 shared_kib;  // that the architecture allows

  SB_KERNEL(attention_backward::sm80::attention_backward_sm80, "ops/attention_backward/sm80/sweep.cuh", dtype, sweep,
            softcap, held, tile_rows, span_rows, x_dim, y_dim, shared_kib);

  using Operand = View4;

  static constexpr int threads = 2 * core::warpgroup_threads;
  static constexpr int stages = 2;
  static constexpr int item_slots = 2;

  SB_CONSTEVAL bool keys_resident() const { return sweep != Sweep::dq; }
  SB_CONSTEVAL bool split() const { return sweep == Sweep::dk_dv_split; }
  SB_CONSTEVAL bool holds_x() const { return held != Held::none; }
  SB_CONSTEVAL bool holds_y() const { return held == Held::both; }
  /// The resident rows of a block.
  SB_CONSTEVAL int rows() const { return item_rows(sweep); }

  SB_CONSTEVAL core::TileShape resident_x() const { return {dtype, rows(), x_dim}; }
  SB_CONSTEVAL core::TileShape resident_y() const { return {dtype, rows(), y_dim}; }
  SB_CONSTEVAL core::TileShape x_tile() const { return {dtype, tile_rows, x_dim}; }
  SB_CONSTEVAL core::TileShape y_tile() const { return {dtype, tile_rows, y_dim}; }
  /// Streamed queries bring their LSE along with x, and their δ with y.
  SB_CONSTEVAL int statistics_bytes() const { return keys_resident() ? tile_rows * int{sizeof(float)} : 0; }

  SB_CONSTEVAL SharedLayout shared() const {
    Allocator<int> passing;
    Allocator<int> memory;
    SharedLayout layout = {.resident_x = (holds_x() ? passing : memory).take(resident_x().bytes()),
                           .resident_y = (holds_y() ? passing : memory).take(resident_y().bytes()),
                           .x = memory.take(stages * x_tile().bytes()),
                           .y = memory.take(stages * y_tile().bytes()),
                           .lse = memory.take(stages * statistics_bytes()),
                           .delta = memory.take(stages * statistics_bytes()),
                           .items = greater(passing.end(), memory.end()),
                           .bytes = 0};
    layout.bytes = layout.items + item_slots * int{sizeof(Item)};
    return layout;
  }
};

using Params = SweepParams<Config::Operand>;

}  // namespace samebits::ops::attention_backward::sm80
