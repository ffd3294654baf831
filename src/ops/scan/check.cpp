// The rules for a scan's arguments, and their reduction to a `Problem`.
#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/checks.h"
#include "cpu/machine.h"
#include "ops/scan/common/combine.h"
#include "ops/scan/problem.h"
#include "samebits/text.h"

namespace samebits::ops::scan {
namespace {

using enum Error::Kind;

/// Bits of an integer's magnitude.
int digits_of(DType integer) {
  return integer == DType::boolean ? 1 : 8 * size_of(integer) - (is_signed_integer(integer) ? 1 : 0);
}

u64 highest_of(DType integer) { return ~u64{0} >> (64 - digits_of(integer)); }
i64 lowest_of(DType integer) { return is_signed_integer(integer) ? static_cast<i64>(~highest_of(integer)) : 0; }

void check_out(const TensorView& x, const MutableTensorView& out) {
  using D = DType;
  if (x.dtype == D::f64) {
    check::tensor({"out", out}, {D::f64}, x.device);
  } else if (is_float(x.dtype)) {
    check::tensor({"out", out}, {D::bf16, D::f16, D::f32, D::f64}, x.device);
  } else {
    check::tensor({"out", out}, {D::int8, D::int16, D::i32, D::i64, D::uint8, D::uint16, D::uint32, D::uint64},
                  x.device);
    if (lowest_of(out.dtype) > lowest_of(x.dtype) || highest_of(out.dtype) < highest_of(x.dtype)) {
      fail(type, "out has type ", out.dtype, "; it must hold every value of the type of x, ", x.dtype);
    }
  }
  check::shape({"out", out}, x.shape);
}

/// The bits of the accumulator that a number, or no `init`, stands for.
u64 init_bits(const ScanOptions& options, DType out) {
  const auto* integer = std::get_if<std::int64_t>(&options.init);
  const auto* real = std::get_if<double>(&options.init);
  if (is_float(out)) {
    const cpu::IeeeMode mode;
    const double number = real != nullptr      ? *real
                          : integer != nullptr ? static_cast<double>(*integer)
                                               : identity_of<double>(options.op);
    return out == DType::f64 ? std::bit_cast<u64>(number) : bits_of(static_cast<float>(number));
  }
  if (real != nullptr) fail(type, "init is ", *real, ", a float; for out of type ", out, " it must be an integer");
  if (integer == nullptr) {
    if (options.op == ScanOp::min) return highest_of(out);
    return options.op == ScanOp::max ? lowest_of(out) : identity_of<i64>(options.op);
  }
  if (*integer < lowest_of(out) || (*integer > 0 && static_cast<u64>(*integer) > highest_of(out))) {
    fail(value, "init is ", *integer, "; for out of type ", out, " it must be from ", lowest_of(out), " to ",
         highest_of(out));
  }
  return *integer;
}

/// The keys' strides along the axes of `x`.
Dims key_strides(const TensorView& x, const std::optional<TensorView>& keys, int axis) {
  Dims strides = x.strides;
  for (int i = 0; i < x.rank(); ++i) strides[i] = 0;
  if (!keys) return strides;
  check::tensor({"keys", *keys}, check::indices, x.device);
  if (keys->shape == x.shape) return keys->strides;
  if (keys->shape != Dims{x.shape[axis]}) {
    fail(value, "keys has shape ", keys->shape, "; it must be that of x, ", x.shape, ", or ", Dims{x.shape[axis]});
  }
  strides[axis] = keys->strides[0];
  return strides;
}

/// Appends an axis to those across the rows, which come from the innermost outward.
void add_across(Layout& layout, const Axis& axis) {
  Axis& last = layout.across[layout.rank - 1];
  const auto continues = [&](Tensor tensor) { return axis.stride[tensor] == last.stride[tensor] * last.extent; };
  if (layout.rows == 1) {
    last = axis;
  } else if (continues(in_x) && continues(in_out) && continues(in_keys)) {
    last.extent *= axis.extent;
  } else {
    layout.across[layout.rank++] = axis;
  }
  layout.rows *= axis.extent;
}

/// Sets the layout and the pointers. A reverse scan flips every axis, so that rows which abut still do.
void lay_out(const TensorView& x, const MutableTensorView& out, const ScanOptions& options, Params& params) {
  const int along = (options.axis + x.rank()) % x.rank();
  const Dims keys = key_strides(x, options.keys, along);
  if (x.elements() == 0) {
    params.layout.rows = 0;
    return;
  }
  i64 origin[tensors] = {};
  std::array<Axis, Dims::max_rank> across;
  for (int i = 0; i < x.rank(); ++i) {
    Axis axis = {x.shape[i], {x.strides[i], out.strides[i], keys[i]}};
    if (axis.extent == 1) axis = {1, {1, 1, 1}};  // its strides may be anything
    for (int tensor = 0; options.reverse && tensor < tensors; ++tensor) {
      origin[tensor] += (axis.extent - 1) * axis.stride[tensor];
      axis.stride[tensor] *= -1;
    }
    (i == along ? params.layout.along : across[i]) = axis;
  }
  std::ranges::sort(across, {}, [](const Axis& axis) { return std::abs(axis.stride[in_out]); });
  for (const Axis& axis : across) {
    if (axis.extent > 1) add_across(params.layout, axis);
  }

  const auto moved = [&](const TensorView& view, Tensor tensor) {
    return reinterpret_cast<void*>(reinterpret_cast<u64>(view.data) + origin[tensor] * size_of(view.dtype));
  };
  params.x = moved(x, in_x);
  params.out = moved(out, in_out);
  if (options.keys) params.keys = {.data = moved(*options.keys, in_keys), .dtype = options.keys->dtype};
}

}  // namespace

void check_input(const TensorView& x, const ScanOptions& options) {
  using D = DType;
  check::tensor({"x", x},
                {D::bf16, D::f16, D::f32, D::f64, D::int8, D::int16, D::i32, D::i64, D::uint8, D::uint16, D::uint32,
                 D::uint64, D::boolean},
                x.device);
  if (x.rank() == 0) fail(value, "x has shape []; it must have an axis");
  if (options.axis < -x.rank() || options.axis >= x.rank()) {
    fail(value, "axis is ", options.axis, "; for x of shape ", x.shape, " it must be from ", -x.rank(), " to ",
         x.rank() - 1);
  }
  if (x.shape[options.axis] > max_length) {
    fail(value, "x has shape ", x.shape, "; the extent of axis ", options.axis, " must be at most ", max_length);
  }
  if (options.op > ScanOp::logsumexp) {
    fail(value, "op is ", static_cast<int>(options.op), "; it must be one of ScanOp's values");
  }
  if (options.op == ScanOp::logsumexp && !is_float(x.dtype)) {
    fail(type, "x has type ", x.dtype, "; op logsumexp needs bf16, f16, f32 or f64");
  }
  if (options.offsets && options.keys) fail(value, "offsets and keys are both given; only one may be");
}

Problem describe(const TensorView& x, const MutableTensorView& out, const ScanOptions& options) {
  check_input(x, options);
  check_out(x, out);
  Problem problem = {{x.dtype, out.dtype, options.op}, {}, options.keys.has_value(), options.offsets.has_value()};
  Params& params = problem.params;
  lay_out(x, out, options, params);
  params.exclusive = options.exclusive;
  params.init = init_bits(options, out.dtype);
  if (const auto* init = std::get_if<TensorView>(&options.init)) {
    check::tensor({"init", *init}, {out.dtype}, x.device);
    if (init->elements() != 1) fail(value, "init has shape ", init->shape, "; it must have one element");
    params.init_on_device = init->data;
  }
  if (const auto& offsets = options.offsets) {
    if (offsets->rank() != 1 || offsets->shape[0] < 1) {
      fail(value, "offsets has shape ", offsets->shape, "; it must be [segments + 1]");
    }
    params.cuts = {check::vector("offsets", offsets, offsets->shape[0], check::indices, x.device), offsets->shape[0],
                   params.layout.length(), options.reverse};
  }
  return problem;
}

}  // namespace samebits::ops::scan
