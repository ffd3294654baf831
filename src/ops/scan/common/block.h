// A scanning thread block: its threads and its shared memory.
#pragma once

#include "device/core/layout.h"
#include "ops/scan/common/schedule.h"

namespace samebits::ops::scan {

// A block has a worker thread for each run of a tile, and a producer warp.
inline constexpr int workers = piece_runs;
inline constexpr int block_threads = workers + core::warp_threads;

/// The positions of a tile that move in whole chunks of 16 bytes. The workers move the rest, one element at a time.
struct Span {
  int first = 0;
  int count = 0;
};

/// The positions that a tile covers.
struct TileRange {
  int count = 0;      // of positions; 0 ends the block's work
  bool full = false;  // it is one whole piece
  int piece = 0;      // the number of its first piece, in the row or segment
  i64 row = 0;
  i64 begin = 0;  // the position of its first element in that row
  i64 first_cut = 0;
  i64 end_cut = 0;
};

/// What the producer tells the workers.
struct TileMessage {
  TileRange tile;
  const void* x = nullptr;  // the tile's first element
  void* out = nullptr;
  int x_shift = 0;  // of each stage, so that it is aligned as its tensor is
  int out_shift = 0;
  Span loaded;
  Span stored;
};

/// What a block may have on every portable target.
inline constexpr int portable_shared_kib = 99;

/// The blocks of `bytes` each that fit on an SM, where one block may have `shared_kib`.
constexpr int blocks_that_fit(int bytes, int shared_kib) { return greater(1024 * shared_kib / (bytes + 1024), 1); }

/// Offsets in dynamic shared memory, given the bytes of an input, an output and a value in between.
struct SharedLayout {
  static constexpr int alignment = 128;

  int x_size = 0;
  int out_size = 0;
  int value_size = 0;
  bool portable = false;

  /// Larger elements are read and written where they lie.
  SB_CONSTEVAL bool staged() const { return x_size <= (portable ? 8 : 24); }
  /// Results replace their inputs where they are as large.
  SB_CONSTEVAL bool one_stage() const { return x_size == out_size; }
  SB_CONSTEVAL int stage_bytes(int size) const { return staged() ? piece_length * size + 2 * alignment : 0; }

  SB_CONSTEVAL int out_stage() const { return one_stage() ? 0 : stage_bytes(x_size); }
  SB_CONSTEVAL int message() const { return out_stage() + stage_bytes(out_size); }
  SB_CONSTEVAL int barriers() const { return message() + static_cast<int>(sizeof(TileMessage)); }
  SB_CONSTEVAL int key_changes() const { return barriers() + 16; }  // a bit for each position
  SB_CONSTEVAL int tails() const { return round_up(key_changes() + piece_length / 8, alignment); }
  SB_CONSTEVAL int run_totals() const { return tails() + workers * value_size; }
  SB_CONSTEVAL int bundle_totals() const { return run_totals() + workers * value_size; }
  SB_CONSTEVAL int siblings() const { return round_up(bundle_totals() + inner_radix * value_size, alignment); }
  /// One for each outer level, and then `init`.
  SB_CONSTEVAL int carries() const { return siblings() + outer_levels * outer_radix * value_size; }
  SB_CONSTEVAL int bytes() const { return carries() + (outer_levels + 1) * value_size; }

  /// Several blocks share an SM, so that some load while others wait: at most this many, on any GPU.
  SB_CONSTEVAL int blocks_per_sm() const {
    // A portable block's workers also move the tile, which takes more registers.
    const int by_registers = value_size > 8 ? 2 : value_size > 4 ? 3 : portable ? 4 : 5;
    return lesser(blocks_that_fit(bytes(), core::default_shared_kib), by_registers);
  }
};

}  // namespace samebits::ops::scan
