// How a scan's rows are cut into tiles, and what the thread blocks tell each other through the workspace.
//
// Positions count in the order of the scan. A reverse scan is a forward one over negated strides.
#pragma once

#include "common/base.h"
#include "ops/scan/spec.h"

namespace samebits::ops::scan {

/// Indexes the strides of an `Axis`.
enum Tensor : u8 { in_x, in_out, in_keys, tensors };

struct Axis {
  i64 extent = 1;
  i64 stride[tensors] = {};  // in elements
};

/// The scanned axis, and the others from the innermost outward, merged where every tensor allows.
struct Layout {
  Axis along;
  Axis across[7];
  int rank = 1;
  i64 rows = 1;

  [[nodiscard]] constexpr i64 length() const { return along.extent; }

  [[nodiscard]] constexpr i64 offset(Tensor tensor, i64 row, i64 position) const {
    i64 offset = position * along.stride[tensor];
    int axis = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; axis + 1 < rank; ++axis) {
      const auto outer = static_cast<i64>(static_cast<u64>(row) / across[axis].extent);
      offset += (row - outer * across[axis].extent) * across[axis].stride[tensor];
      row = outer;
    }
    return offset + row * across[axis].stride[tensor];
  }

  /// Whether each row goes on where the one before it ends.
  [[nodiscard]] constexpr bool rows_abut(Tensor tensor) const {
    return rank == 1 && across[0].stride[tensor] == along.extent * along.stride[tensor];
  }
};

/// The caller's offsets, as positions in a row.
struct Cuts {
  Vector offsets;
  i64 count = 0;
  i64 length = 0;
  bool reversed = false;

  [[nodiscard]] constexpr i64 operator[](i64 index) const {
    const i64 offset = offsets.index_at((reversed ? count - 1 - index : index) * offsets.stride);
    return reversed ? length - clamped<i64>(offset, 0, length) : clamped<i64>(offset, 0, length);
  }

  /// The first index in [low, high) whose cut is past `position`, or else `high`.
  [[nodiscard]] constexpr i64 after(i64 position, i64 low, i64 high) const {
    while (low < high) {
      const i64 middle = low + (high - low) / 2;
      if ((*this)[middle] > position) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

/// A tile is what a block holds at once: consecutive positions, as many as a piece has at most. Only its first element
/// can have a carry from another tile, since a tile starts where a piece does.
enum class Tiling : u8 {
  packed,    ///< as many whole rows as fit
  cluster,   ///< one piece, and a cluster of blocks holds the row
  chained,   ///< one piece, of a row of any length
  segments,  ///< the pieces that end in a window of the row, or those in two parts if they are too long
};

constexpr bool takes_tickets(Tiling tiling) { return tiling == Tiling::chained || tiling == Tiling::segments; }
/// Whether a row or segment can start inside a tile.
constexpr bool is_ragged(Tiling tiling) { return tiling == Tiling::packed || tiling == Tiling::segments; }

inline constexpr int max_cluster = 8;

/// The slack keeps a window of short segments in one tile.
inline constexpr int window_length = piece_length - 256;

/// The piece of a segment that holds the first position of a window.
struct alignas(8) Boundary {
  i64 begin = 0;
  i64 next_cut = 0;  // the index of the segment's end among the cuts
  int piece = 0;     // its number in the segment
  int reach = 0;     // positions from `begin` to the segment's end, but at most one more than a piece has
};

constexpr Boundary boundary_at(const Cuts& cuts, i64 position) {
  const i64 next = cuts.after(position, 0, cuts.count);
  if (position == cuts.length) return {position, next};
  const i64 start = next > 0 ? cuts[next - 1] : 0;
  const i64 end = next < cuts.count ? cuts[next] : cuts.length;
  const i64 piece = (position - start) / piece_length;
  const i64 begin = start + piece * piece_length;
  return {begin, next, static_cast<int>(piece), static_cast<int>(lesser<i64>(end - begin, piece_length + 1))};
}

inline constexpr int prepare_threads = 1024;
inline constexpr int max_prepare_blocks = 128;

/// The workspace of the look-back, for a tiling that draws its tiles' numbers (*tickets*) from an atomic counter.
///
/// A full piece or group publishes its total, as words of 32 bits with a flag each. Full pieces don't overlap, so the
/// position of one's start, in all rows laid end to end and over `piece_length`, is a slot of its own. A group's slot
/// is likewise that of its first piece over the pieces that it has. So siblings have consecutive slots.
struct TileStates {
  static constexpr int ticket_words = 16;  // a cache line of its own

  u64* words = nullptr;  // the ticket, the totals by level, and for segments the order flags and boundaries
  i64 level_start[outer_levels + 1] = {};  // in words; the last is the end of what must be cleared

  TileStates() = default;
  constexpr TileStates(void* workspace, i64 elements, int words_per_total) : words(static_cast<u64*>(workspace)) {
    level_start[0] = ticket_words;
    for (int level = 0; level < outer_levels; ++level) {
      const i64 slots = (elements / piece_length >> (outer_radix_bits * level)) + 1;
      level_start[level + 1] = level_start[level] + round_up<i64>(slots * words_per_total, ticket_words);
    }
  }

  [[nodiscard]] constexpr i64 cleared_words() const { return level_start[outer_levels]; }
  /// A word for each block of `prepare`, which is not 0 if that saw offsets that decrease.
  [[nodiscard]] constexpr u64* order_flags() const { return words + cleared_words(); }
  [[nodiscard]] constexpr void* boundaries() const { return order_flags() + max_prepare_blocks; }

  [[nodiscard]] constexpr i64 bytes(i64 boundaries) const {
    return 8 * (cleared_words() + (boundaries > 0 ? max_prepare_blocks : 0)) + boundaries * i64{sizeof(Boundary)};
  }
};

constexpr int words_of(int bytes) { return ceil_div(bytes, 4); }

struct Params {
  Layout layout;
  const void* x = nullptr;  // these three point at the first position of the first row
  void* out = nullptr;
  Vector keys;
  Cuts cuts;
  TileStates states;
  i64 row_tiles = 1;  // pieces or windows in a row
  i64 tiles = 0;
  int tile_rows = 1;
  int prepare_blocks = 1;
  u32 sms = 1;
  bool linear[tensors] = {};  // the positions of a tile lie at equal steps
  bool exclusive = false;
  u64 init = 0;                          // an accumulator's bits, for the built-in operators
  const void* init_on_device = nullptr;  // replaces `init`

  /// Sets the counts of tiles, given the layout and the cuts.
  constexpr void count_tiles(Tiling tiling, int usable_sms) {
    sms = usable_sms;
    if (tiling == Tiling::packed) {
      tile_rows = static_cast<int>(piece_length / layout.length());
      tiles = ceil_div<i64>(layout.rows, tile_rows);
    } else {
      row_tiles = ceil_div<i64>(layout.length(), tiling == Tiling::segments ? window_length : piece_length);
      tiles = layout.rows * row_tiles;
    }
    for (u8 i = 0; i < tensors; ++i) linear[i] = tile_rows == 1 || layout.rows_abut(static_cast<Tensor>(i));
    const i64 chores = greater(greater(cuts.count / 4, row_tiles), states.cleared_words());
    prepare_blocks = static_cast<int>(clamped<i64>(ceil_div<i64>(chores, prepare_threads), 1, max_prepare_blocks));
  }
};

/// Picks the tiling of rows without cuts. Clusters save a launch and the tickets, but take a block for every tile. Rows
/// share tiles only if there are many, since a ragged tile takes longer. `most_blocks` is 0 where clusters aren't used.
constexpr Tiling tiling_for(const Layout& layout, i64 most_blocks) {
  constexpr int few_rows = 128;
  const i64 pieces = ceil_div<i64>(layout.length(), piece_length);
  if (2 * layout.length() <= piece_length && layout.rows > few_rows) return Tiling::packed;
  if (pieces <= max_cluster && pieces * layout.rows <= most_blocks) return Tiling::cluster;
  return pieces == 1 ? Tiling::packed : Tiling::chained;
}

}  // namespace samebits::ops::scan
