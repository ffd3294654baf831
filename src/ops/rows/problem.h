// A checked call of a row operator is its kernel's `Params`, which the CPU back end takes too.
#pragma once

#include <array>

#include "ops/operation.h"
#include "ops/rows/common/backward.h"
#include "samebits/rows.h"

namespace samebits::ops::rows {

Dims without_last_axis(const Dims& shape);

/// `x` can be cut into rows of at most `longest` elements.
void check_rows(const check::Named& x, i64 longest = max_length);

/// Checks a call's tensors, and fills in a `Tensor` for each. The views and the `Tensor`s outlive it.
class Arguments {
 public:
  /// What a tensor has for each row.
  enum class Has : u8 {
    values,   // a row that moves in vectors if it is aligned
    entries,  // a row that moves element by element
    one,      // one element; an input may broadcast
    shared,   // the same row of values as all others
  };

  /// `x` has passed `check_rows`.
  Arguments(const check::Named& x, Tensor& tensor);

  void reads(const check::Named& view, Tensor& tensor, Has has, check::DTypes types = check::floats, i64 length = -1);
  void reads(const char* name, const PerRow<float>& given, Setting<float>& setting);
  void reads(const char* name, const PerRow<std::int64_t>& given, Setting<i64>& setting,
             check::DTypes types = check::indices);
  /// Comes after all that is read. A row of `values` may be an input's own memory, element for element.
  void writes(const check::Named& view, Tensor& tensor, Has has, check::DTypes types = check::floats, i64 length = -1);

  /// Merges the leading axes, and sets every `Tensor`'s strides along them.
  [[nodiscard]] Batch batch(i64 length) const;

  void list_memory(check::Footprint& memory) const;

  [[nodiscard]] Device device() const { return entries_[0].view.device; }

 private:
  struct Entry {
    check::Named view;
    Tensor* tensor;
    Has has;
    bool written;

    /// In bytes, along the axis that is `back` before the rows' last. 0 where it broadcasts.
    [[nodiscard]] i64 stride(int back) const;
    [[nodiscard]] bool is_same_memory(const Entry& other) const;
  };

  void add(const Entry& entry, check::DTypes types, i64 length);

  std::array<Entry, 10> entries_;
  int count_ = 0;
};

void run_cpu(const NormParams& params);
void run_cpu(const ActivationParams& params);
void run_cpu(const SoftmaxParams& params);
void run_cpu(const TopKParams& params);
void run_cpu(const SampleParams& params);
void run_cpu(const NormBackwardParams& params);
void run_cpu(const ActivationBackwardParams& params);
void run_cpu(const SoftmaxBackwardParams& params);

namespace gpu {
/// For any of those `Params`. The batch may be empty.
template <class Params>
void plan(Params params, Plan& plan);
void plan(NormBackwardParams params, Plan& plan);

/// As many elements as fill 16 bytes of the widest type, so that a warp's accesses have no gaps.
int run_for(const Batch& batch, std::initializer_list<const Tensor*> tensors);

/// Adds the launch that joins the parts of one or two weights' gradients.
void plan_join(const JoinParams& params, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::rows
