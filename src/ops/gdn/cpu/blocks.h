// The matrices of a prefill on the CPU: FP32 sums, and their products on the tensor core's model.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace samebits::ops::gdn {

/// An operand whose entry (i, k) is `value(i, k)`, rounded to a 16-bit type.
cpu::Matrix rounded(DType type, int rows, int depth, const auto& value) {
  cpu::Matrix matrix(type, rows, depth);
  for (int i = 0; i < rows; ++i) {
    u8* row = matrix.row(i);
    for (int k = 0; type == DType::bf16 && k < depth; ++k) cpu::store(row, DType::bf16, k, value(i, k));
    for (int k = 0; type == DType::f16 && k < depth; ++k) cpu::store(row, DType::f16, k, value(i, k));
  }
  return matrix;
}

/// A matrix of accumulators, which start as zeros.
class Sums {
 public:
  Sums(int rows, int columns) : columns_(columns), entries_(i64{rows} * columns) {}

  /// a · bᵀ
  Sums(const cpu::Matrix& a, const cpu::Matrix& b) : Sums(a.panel().rows, b.panel().rows) { add(a, b); }

  /// Steps on through a · bᵀ.
  void add(const cpu::Matrix& a, const cpu::Matrix& b) {
    cpu::multiply_add(a.panel(), b.panel(), a.depth(), entries_.data(), columns_);
  }

  float& operator()(int i, int j) { return entries_[i * columns_ + j]; }
  float operator()(int i, int j) const { return entries_[i * columns_ + j]; }

  /// Calls `visit(entry, i, j)`.
  void for_each(const auto& visit) {
    for (int i = 0; i * columns_ < std::ssize(entries_); ++i) {
      for (int j = 0; j < columns_; ++j) visit((*this)(i, j), i, j);
    }
  }

 private:
  i64 columns_;
  std::vector<float> entries_;
};

}  // namespace samebits::ops::gdn
