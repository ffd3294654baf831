// Reduces a checked call to a `Problem`: four axes for every tensor, and gates apart from up values.
#include <array>
#include <bit>
#include <cstddef>
#include <variant>

#include "common/blocks.h"
#include "ops/gemm/check.h"
#include "samebits/text.h"

namespace samebits::ops::gemm {
namespace {

using enum Error::Kind;

i64 stride_along(const TensorView& view, int axis) {
  return extent_along(view, axis) > 1 && view.shape[-1] > 0 ? view.strides[axis] : 0;
}

/// The stride is 0 where one scale serves the whole operand.
i64 scale_stride(const Operand& operand, int axis) {
  return operand.scale && is_block_scaled(operand.format) ? stride_along(*operand.scale, axis) : 0;
}

/// Null unless the output has a scale for each block.
const MutableTensorView* out_blocks(const GemmOptions& options) {
  const bool in_blocks = options.quantize && is_block_scaled(options.quantize->format);
  return in_blocks && options.out_scales ? &*options.out_scales : nullptr;
}

enum Tensor : u8 { of_a, of_a_scale, of_b, of_b_scale, of_residual, of_out, of_out_scale, of_kept, tensors };

/// An axis of the output, with the stride that each tensor has along it.
struct Axis {
  i64 extent = 1;
  std::array<i64, tensors> stride = {};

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
    for (std::size_t i = 0; i < stride.size(); ++i) {
      if (outer.stride[i] != extent * stride[i]) return false;
    }
    return true;
  }
};

struct Axes {
  Axis outer;
  Axis inner;
  Axis rows;

  /// The view of a tensor whose rows are the output's.
  template <class Void>
  [[nodiscard]] View4 view(const BasicTensorView<Void>& whole, DType dtype, Tensor tensor, i64 column_stride) const {
    return {const_cast<void*>(whole.data),
            dtype,
            {outer.extent, inner.extent, rows.extent, whole.shape[-1]},
            {outer.stride[tensor], inner.stride[tensor], rows.stride[tensor], column_stride}};
  }
};

Axis axis_of(const Arguments& call, int axis) {
  const auto& [a, b, groups, out, options] = call;
  const bool batch = axis < -2;
  const MutableTensorView* blocks = out_blocks(options);
  Axis along = {.extent = out.shape[axis]};
  if (a.data.shape[-1] > 0) along.stride[of_a] = batch ? stride_along(a.data, axis) : a.data.strides[axis];
  along.stride[of_a_scale] = scale_stride(a, axis);
  along.stride[of_b] = batch ? stride_along(b.data, axis) : 0;
  along.stride[of_b_scale] = batch ? scale_stride(b, axis) : 0;
  along.stride[of_residual] = options.residual ? stride_along(*options.residual, axis) : 0;
  along.stride[of_out] = out.strides[axis];
  along.stride[of_out_scale] = blocks != nullptr ? blocks->strides[axis] : 0;
  along.stride[of_kept] = options.preactivation ? options.preactivation->strides[axis] : 0;
  return along;
}

Axes merge_axes(const Arguments& call) {
  const auto& [a, b, groups, out, options] = call;
  const bool empty = out.elements() == 0;
  const bool rows_stand_alone = block_rows(a.format) == 1;  // else each matrix starts its own blocks of rows
  Axes axes = {.outer = {}, .inner = {}, .rows = axis_of(call, -2)};
  for (int axis = -3; axis >= -out.rank(); --axis) {
    const Axis next = axis_of(call, axis);
    const bool shares_b = next.stride[of_b] == 0 && next.stride[of_b_scale] == 0;
    if (next.extent == 1 || (shares_b && rows_stand_alone && axes.rows.absorb(next, empty))) continue;
    if (axes.outer.extent * axes.inner.extent * next.extent > max_extent) {
      fail(value, "out has shape ", out.shape, "; the product of its batch dimensions must be at most 2^30");
    }
    if (!axes.inner.absorb(next, empty) && !axes.outer.absorb(next, empty)) {
      fail(value, "a, b and out have shapes ", a.data.shape, ", ", b.data.shape, " and ", out.shape, ", and strides ",
           a.data.strides, ", ", b.data.strides, " and ", out.strides,
           "; their leading dimensions must merge into two, with those of any scales and residual, so expand them all "
           "and make them contiguous");
    }
  }
  return axes;
}

/// The strides are those of the operand's `scale`.
Matrices with_scales(const View4& elements, const Operand& operand, i64 outer, i64 inner, i64 row) {
  Matrices matrices = {.elements = elements, .scales = {}, .blocks = {}};
  if (const std::optional<TensorView>* whole = matrix_scale(operand); whole != nullptr && *whole) {
    const TensorView& scale = **whole;
    const bool per_group = scale.rank() > 0 && scale.shape[0] > 1;
    matrices.scales = {static_cast<const float*>(scale.data), {0, per_group ? scale.strides[0] : 0, 0}};
  }
  if (!operand.scale || !is_block_scaled(operand.format)) return matrices;
  if (operand.format == Format::fp8_row) {
    // A lone row has a stride too, so that M = 1 needs no kernel of its own.
    const i64 row_stride = elements.shape[2] > 1 ? row : 1;
    matrices.scales = {static_cast<const float*>(operand.scale->data), {outer, inner, row_stride}};
  } else {
    matrices.blocks = {.data = operand.scale->data,
                       .stride = {outer, inner, row, scale_stride(operand, -1)},
                       .rows_log2 = std::countr_zero(static_cast<u32>(block_rows(operand.format))),
                       .format = operand.format};
  }
  return matrices;
}

Matrices a_matrices(const Operand& a, const Axes& axes) {
  return with_scales(axes.view(a.data, element_type(a.format, a.data.dtype), of_a, a.data.strides[-1]), a,
                     axes.outer.stride[of_a_scale], axes.inner.stride[of_a_scale], axes.rows.stride[of_a_scale]);
}

Matrices b_matrices(const Operand& b, const Axis& outer, const Axis& inner) {
  const View4 elements = {const_cast<void*>(b.data.data),
                          element_type(b.format, b.data.dtype),
                          {outer.extent, inner.extent, b.data.shape[-2], b.data.shape[-1]},
                          {outer.stride[of_b], inner.stride[of_b], b.data.strides[-2], b.data.strides[-1]}};
  return with_scales(elements, b, outer.stride[of_b_scale], inner.stride[of_b_scale], scale_stride(b, -2));
}

Axis groups_axis(const Operand& b) {
  Axis axis = {.extent = b.data.shape[0]};
  axis.stride[of_b] = stride_along(b.data, -3);
  axis.stride[of_b_scale] = scale_stride(b, -3);
  return axis;
}

Vector last_axis(const TensorView& view) { return {view.data, stride_along(view, -1), view.dtype}; }

OutScales out_scales_of(const QuantizeOptions& how, const MutableTensorView& scales, const Axes& axes) {
  OutScales result = {.format = how.format};
  if (is_block_scaled(how.format)) {
    result.blocks = axes.view(scales, scale_type(how.format), of_out_scale, scales.strides[-1]);
  } else {
    result.used = static_cast<float*>(scales.data);
  }
  if (how.global_scale) result.used = static_cast<float*>(how.global_scale->data);
  if (const auto* number = std::get_if<float>(&how.scale)) result.value = *number;
  if (const auto* view = std::get_if<TensorView>(&how.scale)) result.given = static_cast<const float*>(view->data);
  return result;
}

/// It adds to the address as an integer, because a query's pointers may be null.
template <class T>
void advance(T*& pointer, i64 elements, DType type) {
  pointer = std::bit_cast<T*>(std::bit_cast<u64>(pointer) + static_cast<u64>(elements * size_of(type)));
}

/// Leaves the gates' rows in `b` and `bias`, and gives the others to `up` and `up_bias`.
void split_gates(Problem& problem) {
  Matrices& gates = problem.b;
  gates.elements.shape[2] /= 2;
  const bool interleaved = problem.activation.interleaved && problem.n() > 0;
  const i64 first_up = interleaved ? 1 : problem.n();

  Matrices& up = problem.up = gates;
  problem.up_bias = problem.bias;
  advance(up.elements.data, first_up * up.elements.stride[2], up.elements.dtype);
  advance(up.scales.data, first_up * up.scales.stride[2], DType::f32);
  advance(up.blocks.data, up.blocks.offset(0, 0, first_up), scale_type(up.blocks.format));
  advance(problem.up_bias.columns.data, first_up * problem.bias.columns.stride, problem.bias.columns.dtype);
  if (!interleaved) return;
  for (Matrices* half : {&gates, &up}) {
    half->elements.stride[2] *= 2;
    half->scales.stride[2] *= 2;
    half->blocks.stride[2] *= 2;
  }
  problem.up_bias.columns.stride = problem.bias.columns.stride *= 2;
}

}  // namespace

Problem reduce(const Arguments& call) {
  const auto& [a, b, groups, out, options] = call;
  const Axes axes = merge_axes(call);
  const Format out_format = options.quantize ? options.quantize->format : Format::plain;
  Problem problem = {.a = a_matrices(a, axes),
                     .b = b_matrices(b, axes.outer, groups.has_value() ? groups_axis(b) : axes.inner),
                     .out = axes.view(out, element_type(out_format, out.dtype), of_out, 1),
                     .alpha = options.alpha,
                     .activation = options.activation,
                     .tuning = options.tuning};
  if (options.bias) problem.bias = {last_axis(*options.bias), stride_along(*options.bias, -2)};
  if (is_gated(options.activation.kind)) split_gates(problem);
  if (options.residual) problem.residual = axes.view(*options.residual, options.residual->dtype, of_residual, 1);
  if (const std::optional<MutableTensorView>& kept = options.preactivation) {
    problem.preactivation.emplace(axes.view(*kept, kept->dtype, of_kept, 1)).shape[3] = problem.n();
  }
  if (options.quantize && options.out_scales) {
    problem.out_scales = out_scales_of(*options.quantize, *options.out_scales, axes);
  }
  if (groups.has_value()) {
    problem.groups = {last_axis(groups->offsets), static_cast<int>(b.data.shape[0]), groups->zero_rest};
  }
  return problem;
}

}  // namespace samebits::ops::gemm
