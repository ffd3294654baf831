// The rules for the arguments of `gemm` and `grouped_gemm`. Nothing here looks at a pointer.
#pragma once

#include "ops/gemm/problem.h"
#include "runtime/plan.h"
#include "samebits/grouped_gemm.h"

namespace samebits::ops::gemm {

struct Arguments {
  Operand a;
  Operand b;
  std::optional<RowGroups> groups;  // absent in a dense call
  MutableTensorView out;
  GemmOptions options;
};

/// Checks the operands and the activation. Returns the result's shape and default type before any quantization.
OutputSpec result_of(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped);

/// Checks `options.quantize`, which must be there, against a result of this shape.
QuantizeOutput quantized_result(const Dims& shape, const GemmOptions& options);

/// Checks everything. Returns the shape of the result's values.
Dims check_call(const Arguments& call);

/// For the pre-activation of a result of this shape.
void check_preactivation(const TensorView& view, const Operand& a, Dims shape, const Activation& activation);

/// Whether the residual is `out` itself, element for element.
bool adds_in_place(const std::optional<TensorView>& residual, const TensorView& out);

/// The call has passed `check_call`. Its output is plain, or one that the epilogue can quantize.
Problem reduce(const Arguments& call);

/// For operators that are built on a product. The call has passed `check_call`.
void plan(const Arguments& call, runtime::Plan& plan, PriorLaunches prior = {});

/// The product whose groups cut K: out[g] = gradᵀ a, for `grad [rows, N]`, `a [rows, K]` and `out [E, N, K]`. Either of
/// the last two axes of `out` has stride 1.
Problem weight_gradient(const TensorView& grad, const TensorView& a, const TensorView& offsets,
                        const MutableTensorView& out);

/// Where the operand keeps a scale that serves a whole matrix, if its format has one.
inline const std::optional<TensorView>* matrix_scale(const Operand& operand) {
  if (operand.format == Format::fp8_tensor) return &operand.scale;
  return operand.format == Format::nvfp4 ? &operand.global_scale : nullptr;
}

/// `axis` counts from the end. A tensor broadcasts along the axes that it lacks.
inline i64 extent_along(const TensorView& view, int axis) { return -axis <= view.rank() ? view.shape[axis] : 1; }

}  // namespace samebits::ops::gemm
