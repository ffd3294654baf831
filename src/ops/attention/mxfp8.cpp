#include "ops/attention/mxfp8.h"

#include <algorithm>
#include <utility>

#include "samebits/text.h"
#include "samebits/quantize.h"

namespace samebits::ops::attention {
namespace {

using enum Error::Kind;

bool is_mxfp8(const Operand& operand) { return operand.format == Format::mxfp8; }

/// `axis` counts from the end.
void check_axis(const char* name, const Operand& operand, int axis, const char* meaning) {
  const int from_start = operand.data.rank() + axis;
  if (is_mxfp8(operand) && operand.axis != axis && operand.axis != from_start) {
    fail(unsupported, name, " is mxfp8 along axis ", operand.axis, "; it must be scaled along ", meaning, ", axis ",
         from_start, " or ", axis);
  }
}

std::size_t copy_bytes(const Operand& operand) {
  if (!is_mxfp8(operand)) return 0;
  const MutableTensorView copy = widened_view(operand);
  return round_up<std::size_t>(copy.shape[0] * copy.strides[0] * size_of(copy.dtype), 256);
}

}  // namespace

void check_mxfp8(const Operand& q, const Operand& k, const Operand& v) {
  if (!is_mxfp8(q) && !is_mxfp8(k) && !is_mxfp8(v)) return;
  if (!is_mxfp8(k) || !is_mxfp8(v) || (!is_mxfp8(q) && q.data.dtype != DType::bf16)) {
    fail(type, "q, k and v have formats ", q.format, ", ", k.format, " and ", v.format, ", and q has type ",
         q.data.dtype, "; with mxfp8, k and v must both have it, and q must have it or be bf16");
  }
  check_axis("q", q, -1, "its head dimension");
  check_axis("k", k, -1, "its head dimension");
  check_axis("v", v, -3, "the sequence");
}

MutableTensorView widened_view(const Operand& operand) {
  Dims padded = operand.data.shape;
  padded[-1] = round_up<i64>(padded[-1], 8);
  return {nullptr, DType::bf16, operand.data.shape, contiguous_strides(padded), operand.data.device};
}

void Widening::target(const runtime::Architecture& arch) {
  if (arch.has_tcgen05() && is_mxfp8(*operands_[0])) first_ = 2;
}

std::size_t Widening::bytes() const {
  std::size_t total = 0;
  for (const Operand* operand : wanted()) total += copy_bytes(*operand);
  return total;
}

std::size_t Widening::workspace_bytes() const { return operands_[0]->data.device.is_cuda() ? bytes() : 0; }

void Widening::list_kernels(std::vector<Kernel>& kernels) const {
  for (const Operand* operand : wanted()) {
    if (!is_mxfp8(*operand)) continue;
    for (Kernel& kernel : dequantize_kernels(*operand, widened_view(*operand))) {
      if (std::ranges::find(kernels, kernel.name, &Kernel::name) == kernels.end()) kernels.push_back(std::move(kernel));
    }
  }
}

Execution Widening::run(Problem& problem, Execution execution) {
  const std::size_t total = bytes();
  if (total == 0) return execution;

  auto* memory = static_cast<std::byte*>(execution.workspace.data);
  if (problem.device.is_cuda()) {
    execution.workspace = {.data = memory + total, .bytes = execution.workspace.bytes - total};
  } else {
    host_memory_ = std::make_unique_for_overwrite<std::byte[]>(total);
    memory = host_memory_.get();
  }
  View4* const views[] = {&problem.q, &problem.k, &problem.v};
  for (int i = first_; i < 3; ++i) {
    const Operand& operand = *operands_[i];
    if (!is_mxfp8(operand)) continue;
    MutableTensorView copy = widened_view(operand);
    views[i]->data = copy.data = memory;
    dequantize(operand, copy, execution);
    memory += copy_bytes(operand);
  }
  return execution;
}

}  // namespace samebits::ops::attention
