// Matrices of any size on the tensor core's model.
#pragma once

#include <vector>

#include "cpu/formats.h"
#include "cpu/tensor_core.h"

namespace samebits::cpu {

/// An operand: rows of 16-bit or FP8 elements along K. They start as zeros, and are padded to whole blocks. Rows of
/// zeros follow, so that a panel may start at any row.
class Matrix {
 public:
  Matrix(DType type, int rows, int depth)
      : type_(type),
        rows_(rows),
        row_bytes_(round_up(i64{depth} * size_of(type), block_bytes)),
        bytes_((rows + panel_rows - 1) * row_bytes_) {}

  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] i64 row_bytes() const { return row_bytes_; }
  /// In elements, with the padding.
  [[nodiscard]] int depth() const { return static_cast<int>(row_bytes_ / size_of(type_)); }

  [[nodiscard]] u8* row(int i) { return &bytes_[i * row_bytes_]; }

  /// Rows `first` up to `end`, from element `k` on.
  [[nodiscard]] Panel panel(int first, int end, int k = 0) const {
    return {&bytes_[first * row_bytes_ + i64{k} * size_of(type_)], row_bytes_, type_, end - first};
  }
  [[nodiscard]] Panel panel() const { return panel(0, rows_); }

 private:
  DType type_;
  int rows_;
  i64 row_bytes_;
  std::vector<u8> bytes_;
};

/// Steps `sums[i · stride + j]` along row i of `a` and row j of `b`, for any numbers of rows and of whole blocks. The
/// memory of `b` goes on to a whole panel.
void multiply_add(const Panel& a, const Panel& b, int depth, float* sums, i64 stride);

}  // namespace samebits::cpu
