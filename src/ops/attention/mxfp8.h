// MXFP8 operands. Hopper has no block-scaled MMA, so they are dequantized to BF16, which holds an FP8 times a power of
// 2 exactly, and both back ends then see a BF16 problem. Blackwell multiplies an MXFP8 q and k as they are. Its v is
// still dequantized: the tensor core would take it only under E4M3 weights, and only in blocks that line up with the
// tiles.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ops/attention/problem.h"

namespace samebits::ops::attention {

/// The rules for formats and axes. Each operand has passed `check::operand`.
void check_mxfp8(const Operand& q, const Operand& k, const Operand& v);

/// The BF16 copy of an MXFP8 operand, with no memory yet. The TMA unit can address its rows.
MutableTensorView widened_view(const Operand& operand);

/// The copies that a call makes: none, unless it has MXFP8 operands. It refers to the operands, which are checked.
class Widening {
 public:
  Widening(const Operand& q, const Operand& k, const Operand& v) : operands_{&q, &k, &v} {}

  /// Leaves out the copies that `arch` doesn't need.
  void target(const runtime::Architecture& arch);

  /// What the copies take from the start of the workspace: a multiple of 256, and 0 on the CPU.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// Appends those that are not listed already.
  void list_kernels(std::vector<Kernel>& kernels) const;

  /// Makes the copies and points `problem` at them. Returns `execution` with the rest of the workspace. On the CPU the
  /// copies live as long as this object.
  [[nodiscard]] Execution run(Problem& problem, Execution execution);

 private:
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] auto wanted() const { return std::span(operands_).subspan(first_); }

  const Operand* operands_[3];
  int first_ = 0;
  std::unique_ptr<std::byte[]> host_memory_;
};

}  // namespace samebits::ops::attention
