// The argument checks that operators share. A check that passes allocates nothing and builds no string.
//
// An operator checks in two steps. Its constructor calls `tensor` or `operand` on every argument, and looks at no
// pointer. Before it runs, it lists its memory in a `Footprint`.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <optional>

#include "common/base.h"
#include "samebits/activation.h"
#include "samebits/execution.h"
#include "samebits/tensor.h"

namespace samebits::check {

/// A tensor has fewer elements than this, and its strides span fewer bytes, so no sum of a few offsets overflows.
inline constexpr i64 max_size = i64{1} << 56;

/// A tensor under the name that messages give it. It refers to the view, which must outlive it.
struct Named {
  const char* name;
  const void* data;
  DType dtype;
  const Dims* shape;
  const Dims* strides;
  Device device;

  Named() = default;
  template <class Void>
  Named(const char* name, const BasicTensorView<Void>& view)
      : name(name),
        data(view.data),
        dtype(view.dtype),
        shape(&view.shape),
        strides(&view.strides),
        device(view.device) {}
};

using DTypes = std::initializer_list<DType>;

inline constexpr DTypes floats = {DType::bf16, DType::f16, DType::f32};
inline constexpr DTypes indices = {DType::i32, DType::i64};

/// The view is well formed, has one of `types`, and is on `device`, which is that of the call's first tensor.
void tensor(const Named& view, DTypes types, Device device);

using Formats = std::initializer_list<Format>;

/// The one scale of an `fp8_tensor` operand, and null for any other format.
inline const float* scale_of(const Operand& operand) {
  return operand.format == Format::fp8_tensor && operand.scale ? static_cast<const float*>(operand.scale->data)
                                                               : nullptr;
}

/// `tensor` for data whose type, axis and scales must go with its format. A format that is not among those that the
/// operator computes is refused as unsupported. Returns `scale_of(operand)`.
const float* operand(const char* name, const Operand& operand, Device device,
                     Formats computed = {Format::plain, Format::fp8_tensor});

/// `tensor` for the elements of a quantized format.
void elements(const Named& view, Format format, Device device);

/// A block-scaled format can lie along this axis of the tensor.
void block_axis(const Named& view, Format format, int axis);

/// `tensor` for the scale of values of this shape, whose axis has passed `block_axis`. `suffix` extends the name.
void scale(const Named& view, const char* suffix, Format format, const Dims& values, int axis, Device device);

/// `tensor` for one FP32, in a view of any rank.
void scalar(const Named& view, Device device);

/// `tensor` for an optional `[length]`.
Vector vector(const char* name, const std::optional<TensorView>& view, i64 length, DTypes types, Device device);

void shape(const Named& view, const Dims& expected);

/// The last axis has stride 1, unless no two elements lie along it. The view has an axis.
void dense_rows(const Named& view);

/// The kind is known, its parameters are in range, and those that it doesn't use have their defaults.
void activation(const Activation& activation);

/// For the CPU back end, which can read index arrays: `count` offsets, if given, don't fall once clamped to `extent`.
void rising_on_host(const char* name, const Vector& offsets, i64 count, i64 extent);

/// The memory that one call touches. Every view has passed `tensor`, and outlives this object.
///
/// Each must have a pointer that is aligned to its elements, unless it is empty. What is written may overlap neither
/// itself nor anything else, so list all that is read first. Views that interleave without sharing a byte are fine.
class Footprint {
 public:
  /// What becomes of a tensor that has a shape and no memory.
  enum class Nulls : u8 { refused, skipped };

  explicit Footprint(Nulls nulls = Nulls::refused) : nulls_(nulls) {}

  void reads(const Named& view);
  void reads(const char* name, const std::optional<TensorView>& view);
  void reads(const char* name, const char* scale_name, const Operand& operand);
  void writes(const Named& view);
  /// Comes last. Checks the first `bytes` of the workspace.
  void uses(const Workspace& workspace, std::size_t bytes) const;

 private:
  struct Entry {
    Named view;
    u64 begin;  // the addresses that enclose it
    u64 end;
  };

  [[nodiscard]] bool skips(const Named& view) const;
  static Entry locate(const Named& view);
  void refuse_overlap(const Entry& written) const;

  Nulls nulls_;
  std::array<Entry, 24> entries_;
  std::size_t count_ = 0;
};

}  // namespace samebits::check
