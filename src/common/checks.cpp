#include "common/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string>

#include "common/block_shapes.h"
#include "common/overlap.h"
#include "samebits/text.h"

namespace samebits::check {
namespace {

using enum Error::Kind;

bool is_empty(const Named& view) { return std::ranges::find(*view.shape, 0) != view.shape->end(); }

/// Such as "bf16, f16 or f32".
template <class T>
std::string list_of(std::initializer_list<T> choices) {
  std::string text;
  for (const T* entry = choices.begin(); entry != choices.end(); ++entry) {
    if (entry != choices.begin()) text += entry + 1 == choices.end() ? " or " : ", ";
    text += name_of(*entry);
  }
  return text;
}

/// `suffix` extends the name, as in "a.scale".
void check_tensor(const Named& view, const char* suffix, DTypes types, Device device) {
  const Dims& shape = *view.shape;
  const Dims& strides = *view.strides;
  if (std::ranges::find(types, view.dtype) == types.end()) {
    fail(type, view.name, suffix, " has type ", view.dtype, "; it must be ", list_of(types));
  }
  if (view.device.is_cuda() ? view.device.index < 0 : view.device != Device::cpu()) {
    fail(value, view.name, suffix, " is on a device of kind ", static_cast<int>(view.device.kind), " and index ",
         view.device.index, "; it must be Device::cpu(), or Device::cuda(index) with an index of 0 or more");
  }
  if (view.device != device) {
    fail(value, view.name, suffix, " is on ", view.device, "; it must be on ", device, " with the other tensors");
  }
  if (strides.rank() != shape.rank()) {
    fail(value, view.name, suffix, " has shape ", shape, " and strides ", strides, "; each axis must have one stride");
  }

  // Sizes are taken as if no extent were 0, so that an empty view's other extents are safe to multiply too.
  i64 elements = 1;
  i64 span = 1;
  const i64 max_span = max_size / 8;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] < 0) fail(value, view.name, suffix, " has shape ", shape, "; no extent may be negative");
    if (shape[axis] <= 1) continue;
    if (__builtin_mul_overflow(elements, shape[axis], &elements) || elements >= max_size) {
      fail(value, view.name, suffix, " has shape ", shape, "; it must have fewer than 2^56 elements");
    }
    i64 reach = 0;
    const bool overflow = __builtin_mul_overflow(strides[axis], shape[axis] - 1, &reach);
    span += overflow ? max_span : std::abs(clamped(reach, -max_span, max_span));
  }
  if (span >= max_span) {
    fail(value, view.name, suffix, " has shape ", shape, " and strides ", strides,
         "; it must span fewer than 2^53 elements");
  }
}

void check_scalar(const Named& view, const char* suffix, Device device) {
  check_tensor(view, suffix, {DType::f32}, device);
  if (!std::ranges::all_of(*view.shape, [](i64 extent) { return extent == 1; })) {
    fail(value, view.name, suffix, " has shape ", *view.shape, "; it must have one element");
  }
}

/// `check_tensor` for types that a format dictates.
void check_part(const Named& view, const char* suffix, DTypes types, Format format, Device device) {
  if (std::ranges::find(types, view.dtype) == types.end()) {
    fail(type, view.name, suffix, " has type ", view.dtype, "; format ", format, " needs ", list_of(types));
  }
  check_tensor(view, suffix, types, device);
}

}  // namespace

void tensor(const Named& view, DTypes types, Device device) { check_tensor(view, "", types, device); }

void scalar(const Named& view, Device device) { check_scalar(view, "", device); }

const float* operand(const char* name, const Operand& operand, Device device, Formats computed) {
  const Format format = operand.format;
  if (std::ranges::find(computed, format) == computed.end()) {
    fail(is_block_scaled(format) ? unsupported : value, name, " has format ", format, "; this operator takes ",
         list_of(computed));
  }
  if (operand.global_scale && format != Format::nvfp4) {
    fail(value, name, " has format ", format, " and a global_scale; only format nvfp4 has one");
  }
  if (format == Format::plain) {
    tensor({name, operand.data}, {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}, device);
    if (operand.scale) fail(value, name, " has format plain and a scale; a scale needs a format such as fp8_tensor");
    return nullptr;
  }

  elements({name, operand.data}, format, device);
  if (is_block_scaled(format)) block_axis({name, operand.data}, format, operand.axis);
  if (!operand.scale) fail(value, name, " has no scale; format ", format, " needs one");
  scale({name, *operand.scale}, ".scale", format, values_shape(operand), operand.axis, device);
  if (format == Format::nvfp4) {
    if (!operand.global_scale) fail(value, name, " has no global_scale; format nvfp4 needs one");
    check_scalar({name, *operand.global_scale}, ".global_scale", device);
  }
  return scale_of(operand);
}

void elements(const Named& view, Format format, Device device) {
  is_fp4(format) ? check_part(view, "", {DType::uint8, DType::e2m1x2}, format, device)
                 : check_part(view, "", {DType::e4m3, DType::e5m2}, format, device);
}

void block_axis(const Named& view, Format format, int axis) {
  const int rank = view.shape->rank();
  const bool square = block_rows(format) > 1;
  if (rank < (square ? 2 : 1)) {
    fail(value, view.name, " has shape ", *view.shape, "; format ", format, " needs ", square ? "two axes" : "an axis");
  }
  if (axis < -rank || axis >= rank) {
    fail(value, "axis is ", axis, "; for ", view.name, " of shape ", *view.shape, " it must be from ", -rank, " to ",
         rank - 1);
  }
  if (square && (axis + rank) % rank < rank - 2) {
    fail(value, "axis is ", axis, "; for ", view.name, " of shape ", *view.shape, " in format ", format,
         " it must be one of the last two");
  }
}

void scale(const Named& view, const char* suffix, Format format, const Dims& values, int axis, Device device) {
  if (!is_block_scaled(format)) {
    check_scalar(view, suffix, device);
    return;
  }
  scale_type(format) == DType::f32 ? check_part(view, suffix, {DType::f32}, format, device)
                                   : check_part(view, suffix, {DType::uint8, scale_type(format)}, format, device);
  if (const Dims expected = scale_shape(format, values, axis); *view.shape != expected) {
    fail(value, view.name, suffix, " has shape ", *view.shape, "; for ", format, " values of shape ", values,
         " along axis ", axis, " it must be ", expected);
  }
}

Vector vector(const char* name, const std::optional<TensorView>& view, i64 length, DTypes types, Device device) {
  if (!view) return {};
  tensor({name, *view}, types, device);
  shape({name, *view}, {length});
  return {.data = view->data, .stride = length > 1 ? view->strides[0] : 0, .dtype = view->dtype};
}

void shape(const Named& view, const Dims& expected) {
  if (*view.shape != expected) fail(value, view.name, " has shape ", *view.shape, "; it must be ", expected);
}

void dense_rows(const Named& view) {
  if ((*view.strides)[-1] != 1 && (*view.shape)[-1] > 1 && !is_empty(view)) {
    fail(value, view.name, " has strides ", *view.strides, "; its last axis must have stride 1");
  }
}

void activation(const Activation& activation) {
  const auto [kind, slope, limit, up_offset, interleaved] = activation;
  if (kind > ActivationKind::geglu_tanh) {
    fail(value, "activation.kind is ", static_cast<int>(kind), "; it must be one of ActivationKind's values");
  }
  if (!std::isnormal(slope) || slope < 0)
    fail(value, "activation.slope is ", slope, "; it must be positive and finite");
  if (std::isnan(limit) || limit < 0)
    fail(value, "activation.limit is ", limit, "; it must be positive, or 0 for none");
  if (!std::isfinite(up_offset)) fail(value, "activation.up_offset is ", up_offset, "; it must be finite");
  if (slope != 1 && kind != ActivationKind::silu && kind != ActivationKind::sigmoid && kind != ActivationKind::swiglu) {
    fail(value, "activation.slope is ", slope, "; only silu, sigmoid and swiglu have a slope");
  }
  const bool caps = kind == ActivationKind::softcap;
  if (caps && !std::isnormal(limit))
    fail(value, "activation.limit is ", limit, "; softcap needs a finite, positive one");
  if (((limit != 0 && !caps) || up_offset != 0 || interleaved) && !is_gated(kind)) {
    fail(value, "activation has a limit, an up_offset or interleaving; only swiglu, geglu and geglu_tanh have those");
  }
}

void rising_on_host(const char* name, const Vector& offsets, i64 count, i64 extent) {
  for (i64 i = 1; offsets && i < count; ++i) {
    const i64 before = offsets.index_or(i - 1, 0);
    const i64 offset = offsets.index_or(i, 0);
    if (clamped<i64>(offset, 0, extent) < clamped<i64>(before, 0, extent)) {
      fail(value, name, '[', i, "] is ", offset, " after ", before, "; offsets must not decrease");
    }
  }
}

bool Footprint::skips(const Named& view) const {
  return is_empty(view) || (view.data == nullptr && nulls_ == Nulls::skipped);
}

void Footprint::reads(const Named& view) {
  if (!skips(view)) entries_.at(count_++) = locate(view);
}

void Footprint::reads(const char* name, const std::optional<TensorView>& view) {
  if (view) reads({name, *view});
}

void Footprint::reads(const char* name, const char* scale_name, const Operand& operand) {
  reads({name, operand.data});
  reads(scale_name, operand.scale);
  reads("global_scale", operand.global_scale);
}

void Footprint::writes(const Named& view) {
  if (skips(view)) return;
  const Entry entry = locate(view);
  if (may_overlap_itself(view)) {
    fail(value, view.name, " has shape ", *view.shape, " and strides ", *view.strides,
         "; an output must not overlap itself");
  }
  refuse_overlap(entry);
  entries_.at(count_++) = entry;
}

void Footprint::uses(const Workspace& workspace, std::size_t bytes) const {
  if (bytes == 0) return;
  if (workspace.bytes < bytes) {
    fail(value, "workspace has ", workspace.bytes, " bytes; this call needs ", bytes);
  }
  if (workspace.data == nullptr) fail(value, "workspace is null; this call needs ", bytes, " bytes");
  if (reinterpret_cast<u64>(workspace.data) % 16 != 0) {
    fail(value, "workspace is at ", workspace.data, "; it must be aligned to 16 bytes");
  }
  const TensorView used(workspace.data, DType::e4m3, {static_cast<i64>(bytes)});
  refuse_overlap(locate({"workspace", used}));
}

Footprint::Entry Footprint::locate(const Named& view) {
  const i64 size = size_of(view.dtype);
  const u64 address = reinterpret_cast<u64>(view.data);
  if (address == 0) fail(value, view.name, " has shape ", *view.shape, " and null data; only an empty tensor may");
  if ((address & static_cast<u64>(size - 1)) != 0) {
    fail(value, view.name, " is at ", view.data, "; ", view.dtype, " elements must be aligned to ", size, " bytes");
  }

  Entry entry = {view, address, address + static_cast<u64>(size)};
  for (int axis = 0; axis < view.shape->rank(); ++axis) {
    const i64 reach = ((*view.shape)[axis] - 1) * (*view.strides)[axis] * size;
    (reach < 0 ? entry.begin : entry.end) += static_cast<u64>(reach);
  }
  return entry;
}

void Footprint::refuse_overlap(const Entry& written) const {
  for (std::size_t i = 0; i < count_; ++i) {
    const Entry& other = entries_[i];
    if (written.begin < other.end && other.begin < written.end && may_overlap(written.view, other.view)) {
      fail(value, written.view.name, " at ", written.view.data, " overlaps ", other.view.name, " at ", other.view.data,
           "; what a call writes must not share memory with its other arguments");
    }
  }
}

}  // namespace samebits::check
