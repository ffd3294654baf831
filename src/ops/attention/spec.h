// What every attention path must agree on, on the GPU and the CPU: which keys a query sees, and how keys are grouped.
// docs/numerics.md gives the whole order of arithmetic.
#pragma once

#include "common/base.h"
#include "device/core/order.h"

namespace samebits::ops::attention {

// Keys are grouped by absolute position. A segment's softmax starts from scratch and takes its tiles last to first;
// the segments are then folded last to first. So a segment can be computed anywhere, as decoding needs.
inline constexpr int key_tile = 128;
inline constexpr int tiles_per_segment = 8;
inline constexpr int key_segment = key_tile * tiles_per_segment;

/// FP8 probabilities are scaled by 2^8 before they are rounded to E4M3, whose largest value is 448.
inline constexpr float fp8_probability_log2 = 8.0F;

/// With 16-bit operands a row's reference point stays put until a logit, in base 2, exceeds it by more than this. Most
/// tiles then need neither their maximum nor a rescaling of the sums, and a probability still fits in FP16.
inline constexpr float lazy_headroom_log2 = 15.0F;

/// The running maximum starts here and not at −inf, so that a tile with no visible key needs no special case.
inline constexpr float no_maximum = -0x1p127F;

/// A reference point is a logit rounded to FP32. Where that rounding can be off by more than a few powers of 2, the
/// weights overflow or vanish, so such a row's results are NaN and never a plausible number.
constexpr bool is_beyond_precision(float reference) {
  return reference != no_maximum && (reference > 0x1p26F || reference < -0x1p26F);
}

inline constexpr int max_head_dim = 256;
inline constexpr int max_length = 1 << 28;
/// A side of the window that hides nothing. Sums of it and two lengths fit an int.
inline constexpr int open_side = 2 * max_length;

/// A half-open range.
struct Range {
  int begin = 0;
  int end = 0;

  constexpr bool operator==(const Range&) const = default;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr int size() const { return end - begin; }
  [[nodiscard]] constexpr bool contains(int i) const { return begin <= i && i < end; }
  [[nodiscard]] constexpr bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
};

constexpr Range intersect(Range a, Range b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }

/// The positions of one key tile.
constexpr Range keys_of_tile(int tile) { return {tile * key_tile, (tile + 1) * key_tile}; }

/// The tiles that hold any of these positions.
constexpr Range tiles_of_keys(Range keys) {
  return keys.empty() ? Range{} : Range{keys.begin / key_tile, ceil_div(keys.end, key_tile)};
}

/// The type that weights are rounded to, and that V has in the product. A 16-bit `q` has FP8 keys widened to its own
/// type, and FP8 values to FP16, which takes one instruction. Both are exact.
constexpr DType weight_type(DType q, DType v) { return is_fp8(q) ? DType::e4m3 : is_fp8(v) ? DType::f16 : v; }

/// One sequence of a batch. Queries are named by their row in `q`. Keys are named by their position, less the whole
/// segments before the first key, which don't matter to the grouping.
struct Sequence {
  Range rows;         // the rows that it writes: real ones and padding
  Range queries;      // the real rows
  Range keys;         // the real positions
  int key_row = 0;    // the key at position p is in row p + key_row of `k` and `v`
  Range window = {};  // query r sees positions r + window.begin up to r + window.end, where they are real

  constexpr bool operator==(const Sequence&) const = default;

  /// The keys that the real query in `row` sees.
  [[nodiscard]] constexpr Range visible(int row) const {
    return intersect(keys, {row + window.begin, row + window.end});
  }

  /// The keys that at least one real query among `rows` sees.
  [[nodiscard]] constexpr Range visible_to_any(Range rows) const {
    const Range real = intersect(rows, queries);
    return real.empty() ? Range{} : Range{visible(real.begin).begin, visible(real.end - 1).end};
  }

  /// The keys that every real query among `rows` sees.
  [[nodiscard]] constexpr Range visible_to_all(Range rows) const {
    const Range real = intersect(rows, queries);
    return real.empty() ? Range{} : Range{visible(real.end - 1).begin, visible(real.begin).end};
  }
};

/// The lengths and the mask of a whole batch. A packed tensor is held as a batch of one, which all sequences share.
struct Sequences {
  int count = 0;
  int q_rows = 0;        // the tensors' extents
  int kv_rows = 0;       // if paged, what a row of the page table can hold
  int left = open_side;  // the window; a causal mask is right = 0
  int right = open_side;
  bool bottom_right = true;
  Vector q_offsets, q_starts, q_lens, kv_offsets, kv_starts, kv_lens, kv_positions;

  /// A packed `q` has two more sequences, all padding: the rows after the last offset, and those before the first.
  [[nodiscard]] constexpr int count_with_padding() const { return count + (q_offsets ? 2 : 0); }

  /// A sequence's index along the first axis of `q` and the outputs, and of `k` and `v` or their page table.
  [[nodiscard]] constexpr int q_batch(int index) const { return q_offsets ? 0 : index; }
  [[nodiscard]] constexpr int kv_batch(int index) const { return kv_offsets ? 0 : index; }

  /// Reads the index arrays. Whatever they hold, the result lies inside the tensors.
  [[nodiscard]] constexpr Sequence operator[](int index) const {
    if (index == count) return padding({offset(q_offsets, count, q_rows), q_rows});
    if (index > count) return padding({0, offset(q_offsets, 0, q_rows)});
    const Range rows = own_rows(q_offsets, index, q_rows);
    const Range q = real_rows(q_starts, q_lens, index, rows);
    const Range kv = real_rows(kv_starts, kv_lens, index, own_rows(kv_offsets, index, kv_rows));
    const int first = static_cast<int>(kv_positions.index_or(index, 0) & (key_segment - 1));
    const Range keys = {first, first + kv.size()};
    const int diagonal = bottom_right ? keys.end - q.end : keys.begin - q.begin;
    return {rows, q, keys, kv.begin - first, {diagonal - left, diagonal + right + 1}};
  }

 private:
  static constexpr Sequence padding(Range rows) { return {rows, {}, {}, 0, {}}; }

  static constexpr int offset(const Vector& offsets, int index, int rows) {
    return static_cast<int>(clamped<i64>(offsets.index_or(index, 0), 0, rows));
  }

  static constexpr Range own_rows(const Vector& offsets, int index, int rows) {
    if (!offsets) return {0, rows};
    const int begin = offset(offsets, index, rows);
    return {begin, greater(begin, offset(offsets, index + 1, rows))};
  }

  static constexpr Range real_rows(const Vector& starts, const Vector& lens, int index, Range own) {
    const i64 begin = own.begin + clamped<i64>(starts.index_or(index, 0), 0, own.size());
    const i64 length = clamped<i64>(lens.index_or(index, own.size()), 0, own.end - begin);
    return {static_cast<int>(begin), static_cast<int>(begin + length)};
  }
};

/// MXFP8's scales along the head dimension: `[B, S, H, ⌈D / 32⌉]`, with any strides.
struct BlockScales {
  View4 q;
  View4 k;
};

/// Where a row of K and V lies along their first two axes.
struct CacheSlot {
  int page;  // negative: there is no such page, and the row reads as zeros
  int row;
};

/// Finds the rows of K and V. Without a table, each sequence's batch is one long page.
struct Pages {
  Vector table;  // the first sequence's page ids
  i64 sequence_stride = 0;
  int count = 0;  // in the pool
  core::Divisor size;

  /// `row` is one of the sequence's real rows.
  [[nodiscard]] constexpr CacheSlot find(int kv_batch, int row) const {
    if (!table) return {kv_batch, row};
    const int place = size.quotient(row);
    const i64 id = table.index_at(kv_batch * sequence_stride + static_cast<u32>(place) * table.stride);
    return {0 <= id && id < count ? static_cast<int>(id) : -1, row - place * size.value()};
  }
};

}  // namespace samebits::ops::attention
