// Reads rows of Q, K and V into the tensor core's operands.
#pragma once

#include <array>

#include "cpu/matrix.h"
#include "ops/attention/problem.h"

namespace samebits::ops::attention {

/// Copies rows of one tensor, and widens FP8 elements if `to` is a 16-bit type.
class RowReader {
 public:
  RowReader(const View4& view, DType to);

  /// The row that starts at element `offset`, or zeros if there is none. `to_stride` is in elements.
  void read(std::optional<i64> offset, u8* to, i64 to_stride = 1) const;

 private:
  const View4& view_;
  DType to_;
  std::array<u16, 256> widened_ = {};
};

/// One tile of the keys and values of a sequence and KV head.
class KeyTile {
 public:
  KeyTile(const Problem& problem, int kv_batch, int kv_head, int key_row);

  /// Other keys keep what they held.
  void read_keys(Range positions);

  /// Other keys' values become zeros.
  void read_values(Range positions);

  [[nodiscard]] bool values_are_finite() const;

  cpu::Matrix keys;
  cpu::Matrix values;  // transposed

 private:
  [[nodiscard]] std::optional<i64> find(const View4& view, int position) const;

  const Problem& problem_;
  int kv_batch_;
  int kv_head_;
  int key_row_;
  RowReader key_reader_;
  RowReader value_reader_;
};

}  // namespace samebits::ops::attention
