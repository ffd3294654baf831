// The rules for a GEMM's arguments, and their reduction to a `Problem`.
#include <array>
#include <bit>

#include "common/blocks.h"
#include "common/checks.h"
#include "common/fail.h"
#include "ops/gemm/problem.h"

namespace samebits {
namespace {

using enum Error::Kind;
using ops::gemm::max_extent;
using ops::gemm::Problem;
using ops::gemm::Scales;
using ops::gemm::Scaling;

void check_matrices(const char* name, const Operand& operand, const char* rows, Device device, check::Formats formats) {
  check::operand(name, operand, device, formats);
  const Dims& shape = operand.data.shape;
  if (shape.rank() < 2) fail(value, name, " has shape ", shape, "; it must be [..., ", rows, ", K]");
  if (shape[-2] > max_extent || shape[-1] > max_extent) {
    fail(value, name, " has shape ", shape, "; ", rows, " and K must each be at most 2^30");
  }
  // Square blocks are the same along either of the last two axes.
  const bool along_k = operand.axis == -1 || operand.axis == shape.rank() - 1 || block_rows(operand.format) > 1;
  if (is_block_scaled(operand.format) && !along_k) {
    fail(unsupported, name, " is ", operand.format, " along axis ", operand.axis,
         "; it must be scaled along K, the last");
  }
}

/// The width of the output.
i64 activated_width(const Operand& b, const Activation& activation) {
  check::activation(activation);
  const i64 n = b.data.shape[-2];
  if (!is_gated(activation.kind)) return n;
  if (n % 2 != 0) fail(value, "b has shape ", b.data.shape, "; a gated activation needs an even N");
  if (b.format == Format::fp8_128x128 && activation.interleaved) {
    fail(unsupported,
         "b has format fp8_128x128 and the activation is interleaved; in that format the gates must be the first half "
         "of N");
  }
  if (b.format == Format::fp8_128x128 && n / 2 % block_rows(b.format) != 0) {
    fail(unsupported, "b has shape ", b.data.shape,
         " and format fp8_128x128; under a gated activation N / 2 must be a multiple of 128");
  }
  return n / 2;
}

/// `axis` counts from the end. A tensor broadcasts along the axes that it lacks.
i64 extent_along(const TensorView& view, int axis) { return -axis <= view.rank() ? view.shape[axis] : 1; }

i64 stride_along(const TensorView& view, int axis) {
  return extent_along(view, axis) > 1 && view.shape[-1] > 0 ? view.strides[axis] : 0;
}

/// 0 where one scale serves the whole operand.
i64 scale_stride(const Operand& operand, int axis) {
  return operand.scale && is_block_scaled(operand.format) ? stride_along(*operand.scale, axis) : 0;
}

void check_residual(const TensorView& residual, check::DTypes types, const MutableTensorView& out) {
  check::tensor({"residual", residual}, types, out.device);
  bool fits = residual.rank() >= 1 && residual.rank() <= out.rank() && residual.shape[-1] == out.shape[-1];
  for (int axis = -2; fits && axis >= -residual.rank(); --axis) {
    fits = residual.shape[axis] == 1 || residual.shape[axis] == out.shape[axis];
  }
  if (!fits) {
    fail(value, "residual has shape ", residual.shape, "; it must be ", out.shape,
         ", or broadcast to that along all but the last axis");
  }
  check::dense_rows({"residual", residual});
}

/// An axis of the output, with the stride that each tensor has along it.
struct Axis {
  i64 extent = 1;
  i64 a = 0;
  i64 a_scale = 0;
  i64 b = 0;
  i64 b_scale = 0;
  i64 residual = 0;
  i64 out = 0;

  /// Takes in `outer`, if the two can be walked as one. Strides don't matter to a call that has nothing to write.
  bool absorb(const Axis& outer, bool empty) {
    if (extent * outer.extent > max_extent) return false;
    if (extent == 1) {
      *this = outer;
    } else if (empty || continues_into(outer)) {
      extent *= outer.extent;
    } else {
      return false;
    }
    return true;
  }

  [[nodiscard]] bool continues_into(const Axis& outer) const {
    return outer.a == extent * a && outer.a_scale == extent * a_scale && outer.b == extent * b &&
           outer.b_scale == extent * b_scale && outer.residual == extent * residual && outer.out == extent * out;
  }
};

/// The outer batch axis, the inner one, and M.
std::array<Axis, 3> merge_axes(const Operand& a, const Operand& b, const std::optional<TensorView>& residual,
                               const MutableTensorView& out) {
  const auto along = [&](int axis) -> Axis {
    const bool batch = axis < -2;
    return {.extent = out.shape[axis],
            .a = batch                  ? stride_along(a.data, axis)
                 : a.data.shape[-1] > 0 ? a.data.strides[axis]
                                        : 0,
            .a_scale = scale_stride(a, axis),
            .b = batch ? stride_along(b.data, axis) : 0,
            .b_scale = batch ? scale_stride(b, axis) : 0,
            .residual = residual ? stride_along(*residual, axis) : 0,
            .out = out.strides[axis]};
  };
  const bool empty = out.elements() == 0;
  const bool rows_stand_alone = block_rows(a.format) == 1;  // else each matrix starts its own blocks of rows
  Axis outer;
  Axis inner;
  Axis rows = along(-2);
  for (int axis = -3; axis >= -out.rank(); --axis) {
    const Axis next = along(axis);
    const bool shares_b = next.b == 0 && next.b_scale == 0;
    if (next.extent == 1 || (shares_b && rows_stand_alone && rows.absorb(next, empty))) continue;
    if (outer.extent * inner.extent * next.extent > max_extent) {
      fail(value, "out has shape ", out.shape, "; the product of its batch dimensions must be at most 2^30");
    }
    if (!inner.absorb(next, empty) && !outer.absorb(next, empty)) {
      fail(value, "a, b and out have shapes ", a.data.shape, ", ", b.data.shape, " and ", out.shape, ", and strides ",
           a.data.strides, ", ", b.data.strides, " and ", out.strides,
           "; their leading dimensions must merge into two, with those of any scales and residual, so expand them all "
           "and make them contiguous");
    }
  }
  return {outer, inner, rows};
}

Scales scales_of(const Operand& operand, i64 outer_stride, i64 inner_stride, i64 row_stride) {
  if (!operand.scale || !is_block_scaled(operand.format)) return {.data = check::scale_of(operand)};
  return {.data = static_cast<const float*>(operand.scale->data),
          .stride = {outer_stride, inner_stride, row_stride, scale_stride(operand, -1)},
          .rows_log2 = std::countr_zero(static_cast<u32>(block_rows(operand.format))),
          .kind = operand.format == Format::fp8_row ? Scaling::row : Scaling::block};
}

/// By integers, because a query's pointers may be null.
template <class T>
T* advanced(T* pointer, i64 bytes) {
  return std::bit_cast<T*>(std::bit_cast<u64>(pointer) + static_cast<u64>(bytes));
}

/// Leaves the gates' rows in `b`, `b_scale` and `bias`, and gives the others to `up`, `up_scale` and `up_bias`.
void split_gates(Problem& problem) {
  const bool interleaved = problem.activation.interleaved && problem.n() > 0;
  const i64 first_up = interleaved ? 1 : problem.n();
  const i64 b_bytes = first_up * problem.b.stride[2] * size_of(problem.b.dtype);
  const i64 scale_bytes = (first_up >> problem.b_scale.rows_log2) * problem.b_scale.stride[2] * size_of(DType::f32);
  const i64 bias_bytes = first_up * problem.bias.stride * size_of(problem.bias.dtype);

  problem.b.shape[2] = problem.n();
  if (interleaved) {
    problem.b.stride[2] *= 2;
    problem.b_scale.stride[2] *= 2;
    problem.bias.stride *= 2;
  }
  problem.up = problem.b;
  problem.up.data = advanced(problem.b.data, b_bytes);
  problem.up_scale = problem.b_scale;
  problem.up_scale.data = advanced(problem.b_scale.data, scale_bytes);
  problem.up_bias = problem.bias;
  problem.up_bias.data = advanced(problem.bias.data, bias_bytes);
}

}  // namespace

OutputSpec gemm_output(const Operand& a, const Operand& b, const GemmOptions& options) {
  using enum Format;
  check_matrices("a", a, "M", a.data.device, {plain, fp8_tensor, fp8_row, fp8_1x128, fp8_128x128});
  check_matrices("b", b, "N", a.data.device, {plain, fp8_tensor, fp8_row, fp8_128x128});
  const bool fp8 = is_fp8(a.data.dtype) && is_fp8(b.data.dtype);
  if (is_16_bit(a.data.dtype) && b.format != plain) {
    fail(unsupported, "a has type ", a.data.dtype, " and b has format ", b.format,
         "; a quantized b needs an FP8 a, so quantize a or dequantize b");
  }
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
  output.shape.push_back(activated_width(b, options.activation));
  return output;
}

ops::gemm::Problem ops::gemm::describe(const Operand& a, const Operand& b, const MutableTensorView& out,
                                       const GemmOptions& options) {
  const check::DTypes floats = {DType::bf16, DType::f16, DType::f32};
  const Device device = a.data.device;
  const Dims shape = gemm_output(a, b, options).shape;
  check::tensor({"out", out}, floats, device);
  check::shape({"out", out}, shape);
  check::dense_rows({"out", out});
  if (options.residual) check_residual(*options.residual, floats, out);

  const i64 n = b.data.shape[-2];
  const i64 k = a.data.shape[-1];
  const auto [outer, inner, rows] = merge_axes(a, b, options.residual, out);
  Problem problem = {
      .device = device,
      .a = {const_cast<void*>(a.data.data),
            a.data.dtype,
            {outer.extent, inner.extent, rows.extent, k},
            {outer.a, inner.a, rows.a, a.data.strides[-1]}},
      .b = {const_cast<void*>(b.data.data),
            b.data.dtype,
            {outer.extent, inner.extent, n, k},
            {outer.b, inner.b, b.data.strides[-2], b.data.strides[-1]}},
      .out = {out.data,
              out.dtype,
              {outer.extent, inner.extent, rows.extent, shape[-1]},
              {outer.out, inner.out, rows.out, 1}},
      .a_scale = scales_of(a, outer.a_scale, inner.a_scale, rows.a_scale),
      .b_scale = scales_of(b, outer.b_scale, inner.b_scale, scale_stride(b, -2)),
      .alpha = options.alpha,
      .bias = check::vector("bias", options.bias, n, floats, device),
      .activation = options.activation,
  };
  if (is_gated(options.activation.kind)) split_gates(problem);
  if (options.residual) {
    problem.residual = View4{const_cast<void*>(options.residual->data),
                             options.residual->dtype,
                             {outer.extent, inner.extent, rows.extent, shape[-1]},
                             {outer.residual, inner.residual, rows.residual, 1}};
  }
  return problem;
}

}  // namespace samebits
