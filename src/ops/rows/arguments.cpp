#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "ops/rows/operation.h"
#include "samebits/text.h"

namespace samebits::ops::rows {

using enum Error::Kind;

Dims without_last_axis(const Dims& shape) {
  Dims leading;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) leading.push_back(shape[axis]);
  return leading;
}

void check_rows(const check::Named& x, i64 longest) {
  check::tensor(x, check::floats, x.device);
  const Dims& shape = *x.shape;
  if (shape.rank() == 0) fail(value, x.name, " has shape ", shape, "; it must have an axis");
  if (shape[-1] > longest) {
    fail(value, x.name, " has shape ", shape, "; its last axis must have at most ", longest, " elements");
  }
  i64 rows = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows *= shape[axis];
  if (rows > std::numeric_limits<int>::max()) {
    fail(value, x.name, " has shape ", shape, "; it must have fewer than 2^31 rows");
  }
}

void check_temperature(const PerRow<float>& temperature) {
  if (const auto* number = std::get_if<float>(&temperature); number && !(std::isfinite(*number) && *number >= 0)) {
    fail(value, "temperature is ", *number, "; it must be finite and not negative");
  }
}

void check_norm(float eps, float weight_offset, bool has_weight) {
  if (!std::isfinite(eps) || eps < 0) {
    fail(value, "eps is ", eps, "; it must be finite and not negative");
  }
  if (!std::isfinite(weight_offset) || (weight_offset != 0 && !has_weight)) {
    fail(value, "weight_offset is ", weight_offset, "; it must be finite, and 0 if there is no weight");
  }
}

Arguments::Arguments(const check::Named& x, Tensor& tensor) {
  entries_[0].view = x;
  reads(x, tensor, Has::values);
}

void Arguments::reads(const check::Named& view, Tensor& tensor, Has has, check::DTypes types, i64 length) {
  add({view, &tensor, has, false}, types, length);
}

void Arguments::reads(const char* name, const PerRow<float>& given, Setting<float>& setting) {
  if (const auto* view = std::get_if<TensorView>(&given)) {
    reads({name, *view}, setting.tensor, Has::one, {DType::f32});
  } else {
    setting.number = std::get<float>(given);
  }
}

void Arguments::reads(const char* name, const PerRow<std::int64_t>& given, Setting<i64>& setting, check::DTypes types) {
  if (const auto* view = std::get_if<TensorView>(&given)) {
    reads({name, *view}, setting.tensor, Has::one, types);
    if (view->dtype == DType::uint64) setting.tensor.dtype = DType::i64;  // the kernels read the same bits
  } else {
    setting.number = std::get<std::int64_t>(given);
  }
}

void Arguments::writes(const check::Named& view, Tensor& tensor, Has has, check::DTypes types, i64 length) {
  add({view, &tensor, has, true}, types, length);
}

void Arguments::add(const Entry& entry, check::DTypes types, i64 length) {
  const check::Named& view = entry.view;
  check::tensor(view, types, device());
  Dims expected = *entries_[0].view.shape;
  if (length >= 0) expected[-1] = length;
  if (entry.has == Has::shared) expected = {expected[-1]};
  if (entry.has == Has::one) expected = without_last_axis(expected);

  if (entry.has == Has::one && !entry.written) {
    const Dims& shape = *view.shape;
    bool fits = shape.rank() <= expected.rank();
    for (int axis = -1; fits && axis >= -shape.rank(); --axis) fits = shape[axis] == 1 || shape[axis] == expected[axis];
    if (!fits) {
      fail(value, view.name, " has shape ", shape, "; it must have one element for each row, ", expected,
           ", or broadcast to that");
    }
  } else {
    check::shape(view, expected);
  }
  if (entry.has != Has::one) check::dense_rows(view);

  // What a call writes came to it as a mutable view.
  *entry.tensor = {.data = const_cast<void*>(view.data), .dtype = view.dtype, .present = true};
  entries_.at(count_++) = entry;
}

i64 Arguments::Entry::stride(int back) const {
  const int axis = view.shape->rank() - (has == Has::one ? 1 : 2) - back;
  return axis >= 0 && (*view.shape)[axis] > 1 ? (*view.strides)[axis] * size_of(view.dtype) : 0;
}

bool Arguments::Entry::is_same_memory(const Entry& other) const {
  bool same = has == Has::values && other.has == Has::values && view.data == other.view.data &&
              view.dtype == other.view.dtype && *view.shape == *other.view.shape;
  for (int back = 0; same && back + 1 < view.shape->rank(); ++back) same = stride(back) == other.stride(back);
  return same;
}

Batch Arguments::batch(i64 length) const {
  const std::span entries(entries_.data(), count_);
  const check::Named& x = entries_[0].view;
  const Dims leading = without_last_axis(*x.shape);
  if (std::ranges::find(leading, 0) != leading.end()) return {.length = static_cast<int>(length), .aligned = true};

  int extents[3] = {1, 1, 1};
  int axis = -1;
  for (int back = 0; back < leading.rank(); ++back) {
    const auto extent = static_cast<int>(leading[-1 - back]);
    if (extent == 1) continue;
    const auto continues = [&](const Entry& entry) {
      return entry.stride(back) == entry.tensor->stride[axis] * extents[axis];
    };
    if (axis < 0 || !std::ranges::all_of(entries, continues)) {
      if (++axis == 3) {
        fail(value, x.name, " has shape ", *x.shape, " and strides ", *x.strides,
             "; its leading axes must merge into three, with those of the other tensors, so make them contiguous");
      }
      for (const Entry& entry : entries) entry.tensor->stride[axis] = entry.stride(back);
    }
    extents[axis] *= extent;
  }

  const auto is_aligned = [&](const Entry& entry) {
    if (entry.has != Has::values && entry.has != Has::shared) return true;
    const Tensor& tensor = *entry.tensor;
    const i64 offsets = tensor.stride[0] | tensor.stride[1] | tensor.stride[2] | length * size_of(tensor.dtype);
    return (reinterpret_cast<i64>(tensor.data) | offsets) % 16 == 0;
  };
  return {.rows = extents[0] * extents[1] * extents[2],
          .length = static_cast<int>(length),
          .extents = {core::Divisor(extents[0]), core::Divisor(extents[1])},
          .aligned = std::ranges::all_of(entries, is_aligned)};
}

void Arguments::list_memory(check::Footprint& memory) const {
  const std::span entries(entries_.data(), count_);
  for (const Entry& entry : entries) {
    const auto replaces = [&](const Entry& other) { return other.written && other.is_same_memory(entry); };
    if (entry.written) {
      memory.writes(entry.view);
    } else if (std::ranges::none_of(entries, replaces)) {
      memory.reads(entry.view);
    }
  }
}

}  // namespace samebits::ops::rows
