#include "common/checks.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "common/fail.h"
#include "common/overlap.h"

namespace samebits::check {
namespace {

using enum Error::Kind;

bool is_empty(const Named& view) { return std::ranges::find(*view.shape, 0) != view.shape->end(); }

/// Such as "bf16, f16 or f32".
std::string list_of(DTypes types) {
  std::string text;
  for (const DType* entry = types.begin(); entry != types.end(); ++entry) {
    if (entry != types.begin()) text += entry + 1 == types.end() ? " or " : ", ";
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

}  // namespace

void tensor(const Named& view, DTypes types, Device device) { check_tensor(view, "", types, device); }

void scalar(const Named& view, Device device) { check_scalar(view, "", device); }

const float* operand(const char* name, const Operand& operand, Device device) {
  tensor({name, operand.data}, {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}, device);
  switch (operand.format) {
    case Format::plain:
      if (operand.scale) fail(value, name, " has format plain and a scale; a scale needs format fp8_tensor");
      return nullptr;
    case Format::fp8_tensor:
      if (!is_fp8(operand.data.dtype)) {
        fail(type, name, " has type ", operand.data.dtype, "; format fp8_tensor needs e4m3 or e5m2");
      }
      if (!operand.scale) fail(value, name, " has no scale; format fp8_tensor needs one");
      check_scalar({name, *operand.scale}, ".scale", device);
      return scale_of(operand);
  }
  fail(value, name, " has format ", static_cast<int>(operand.format), "; it must be plain or fp8_tensor");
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

void Footprint::reads(const Named& view) {
  if (!is_empty(view)) entries_.at(count_++) = locate(view);
}

void Footprint::reads(const char* name, const std::optional<TensorView>& view) {
  if (view) reads({name, *view});
}

void Footprint::reads(const char* name, const char* scale_name, const Operand& operand) {
  reads({name, operand.data});
  reads(scale_name, operand.scale);
}

void Footprint::writes(const Named& view) {
  if (is_empty(view)) return;
  const Entry entry = locate(view);
  if (may_overlap_itself(view)) {
    fail(value, view.name, " has shape ", *view.shape, " and strides ", *view.strides,
         "; an output must not overlap itself");
  }
  refuse_overlap(entry);
  entries_.at(count_++) = entry;
}

void Footprint::runs_with(const Execution& execution, std::size_t workspace_bytes) const {
  if (execution.max_sms < 0) fail(value, "max_sms is ", execution.max_sms, "; it must be positive, or 0 for all");
  if (workspace_bytes == 0) return;

  const Workspace& workspace = execution.workspace;
  if (workspace.bytes < workspace_bytes) {
    fail(value, "workspace has ", workspace.bytes, " bytes; this call needs ", workspace_bytes);
  }
  if (workspace.data == nullptr) fail(value, "workspace is null; this call needs ", workspace_bytes, " bytes");
  if (reinterpret_cast<u64>(workspace.data) % 16 != 0) {
    fail(value, "workspace is at ", workspace.data, "; it must be aligned to 16 bytes");
  }
  const TensorView bytes(workspace.data, DType::e4m3, {static_cast<i64>(workspace_bytes)});
  refuse_overlap(locate({"workspace", bytes}));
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
