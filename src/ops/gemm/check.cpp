// The rules for a GEMM's arguments, and their reduction to a `Problem`.
#include <array>

#include "common/checks.h"
#include "common/fail.h"
#include "ops/gemm/problem.h"

namespace samebits {
namespace {

using enum Error::Kind;
using ops::gemm::max_extent;

void check_matrices(const char* name, const Operand& operand, const char* rows, Device device) {
  check::operand(name, operand, device);
  const Dims& shape = operand.data.shape;
  if (shape.rank() < 2) fail(value, name, " has shape ", shape, "; it must be [..., ", rows, ", K]");
  if (shape[-2] > max_extent || shape[-1] > max_extent) {
    fail(value, name, " has shape ", shape, "; ", rows, " and K must each be at most 2^30");
  }
}

/// `axis` counts from the end. A tensor broadcasts along the axes that it lacks.
i64 extent_along(const TensorView& view, int axis) { return -axis <= view.rank() ? view.shape[axis] : 1; }

i64 stride_along(const TensorView& view, int axis) {
  return extent_along(view, axis) > 1 && view.shape[-1] > 0 ? view.strides[axis] : 0;
}

/// An axis of the output, with the stride that each tensor has along it.
struct Axis {
  i64 extent = 1;
  i64 a = 0;
  i64 b = 0;
  i64 out = 0;

  /// Takes in `outer`, if the two can be walked as one. Strides don't matter to a call that has nothing to write.
  bool absorb(const Axis& outer, bool empty) {
    if (extent * outer.extent > max_extent) return false;
    if (extent == 1) {
      *this = outer;
    } else if (empty || (outer.a == extent * a && outer.b == extent * b && outer.out == extent * out)) {
      extent *= outer.extent;
    } else {
      return false;
    }
    return true;
  }
};

/// The outer batch axis, the inner one, and M.
std::array<Axis, 3> merge_axes(const TensorView& a, const TensorView& b, const MutableTensorView& out) {
  const bool empty = out.elements() == 0;
  Axis outer;
  Axis inner;
  Axis rows = {out.shape[-2], a.shape[-1] > 0 ? a.strides[-2] : 0, 0, out.strides[-2]};
  for (int axis = -3; axis >= -out.rank(); --axis) {
    const Axis next = {out.shape[axis], stride_along(a, axis), stride_along(b, axis), out.strides[axis]};
    if (next.extent == 1 || (next.b == 0 && rows.absorb(next, empty))) continue;
    if (outer.extent * inner.extent * next.extent > max_extent) {
      fail(value, "out has shape ", out.shape, "; the product of its batch dimensions must be at most 2^30");
    }
    if (!inner.absorb(next, empty) && !outer.absorb(next, empty)) {
      fail(value, "a, b and out have shapes ", a.shape, ", ", b.shape, " and ", out.shape, ", and strides ", a.strides,
           ", ", b.strides, " and ", out.strides,
           "; their leading dimensions must merge into two, so expand a and b and make all three contiguous");
    }
  }
  return {outer, inner, rows};
}

}  // namespace

OutputSpec gemm_output(const Operand& a, const Operand& b) {
  check_matrices("a", a, "M", a.data.device);
  check_matrices("b", b, "N", a.data.device);
  const bool fp8 = is_fp8(a.data.dtype) && is_fp8(b.data.dtype);
  if (!fp8 && a.data.dtype != b.data.dtype) {
    fail(type, "a has type ", a.data.dtype, " and b has type ", b.data.dtype, "; both must be bf16, f16, or FP8");
  }
  if (a.data.shape[-1] != b.data.shape[-1]) {
    fail(value, "a has shape ", a.data.shape, " and b has shape ", b.data.shape,
         "; they must be [..., M, K] and [..., N, K] with the same K");
  }

  OutputSpec output = {.shape = {}, .dtype = fp8 ? DType::bf16 : a.data.dtype};
  for (int axis = -greater(a.data.rank(), b.data.rank()); axis < -2; ++axis) {
    const i64 of_a = extent_along(a.data, axis);
    const i64 of_b = extent_along(b.data, axis);
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      fail(value, "a has shape ", a.data.shape, " and b has shape ", b.data.shape,
           "; their leading dimensions must broadcast");
    }
    output.shape.push_back(of_a == 1 ? of_b : of_a);
  }
  output.shape.push_back(a.data.shape[-2]);
  output.shape.push_back(b.data.shape[-2]);
  return output;
}

ops::gemm::Problem ops::gemm::describe(const Operand& a, const Operand& b, const MutableTensorView& out,
                                       const GemmOptions& options) {
  const check::DTypes floats = {DType::bf16, DType::f16, DType::f32};
  const Device device = a.data.device;
  const Dims shape = gemm_output(a, b).shape;
  check::tensor({"out", out}, floats, device);
  check::shape({"out", out}, shape);
  check::dense_rows({"out", out});

  const i64 n = shape[-1];
  const i64 k = a.data.shape[-1];
  const auto [outer, inner, rows] = merge_axes(a.data, b.data, out);
  return {
      .device = device,
      .a = {const_cast<void*>(a.data.data),
            a.data.dtype,
            {outer.extent, inner.extent, rows.extent, k},
            {outer.a, inner.a, rows.a, a.data.strides[-1]}},
      .b = {const_cast<void*>(b.data.data),
            b.data.dtype,
            {outer.extent, inner.extent, n, k},
            {outer.b, inner.b, b.data.strides[-2], b.data.strides[-1]}},
      .out = {out.data, out.dtype, {outer.extent, inner.extent, rows.extent, n}, {outer.out, inner.out, rows.out, 1}},
      .a_scale = {check::scale_of(a)},
      .b_scale = {check::scale_of(b)},
      .alpha = options.alpha,
      .bias = check::vector("bias", options.bias, n, floats, device),
  };
}

}  // namespace samebits
