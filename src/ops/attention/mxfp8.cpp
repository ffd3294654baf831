#include "ops/attention/mxfp8.h"

#include "ops/quantize/problem.h"
#include "samebits/text.h"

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

MutableTensorView dequantized_view(const Operand& operand) {
  Dims padded = operand.data.shape;
  padded[-1] = round_up<i64>(padded[-1], 8);
  return {nullptr, DType::bf16, operand.data.shape, contiguous_strides(padded), operand.data.device};
}

Problem with_copies(Problem problem, runtime::Plan& plan, int first) {
  View4* const views[] = {&problem.q, &problem.k, &problem.v};
  for (int i = first; i < 3; ++i) {
    if (problem.mxfp8[i] == nullptr) continue;
    MutableTensorView copy = dequantized_view(*problem.mxfp8[i]);
    views[i]->data = copy.data = plan.take<u16>(round_up<i64>(copy.shape[0] * copy.strides[0], 128));
    quantize::plan_dequantize(*problem.mxfp8[i], copy, plan);
  }
  return problem;
}

}  // namespace samebits::ops::attention
