#pragma once

#include <initializer_list>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "common/base.h"
#include "samebits/execution.h"
#include "samebits/tensor.h"

namespace samebits::trials {

/// Makes a trial's tensors, side by side in an image on the host. Every instance draws the same values.
class Tensors {
 public:
  /// For the tensors and the workspace together.
  static constexpr std::size_t capacity = 2 << 20;

  /// The views are of the image itself.
  Tensors() : base_(image_.data()) {}
  /// The views are of `capacity` bytes on a GPU, to which the caller copies the image.
  Tensors(Device device, void* base) : device_(device), base_(static_cast<u8*>(base)) {}
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  /// Uniform within 1 of `center`. In BF16 around 0 they are multiples of 2^-7, so a sum of up to 256 products has 22
  /// bits, and is exact on every tensor core.
  MutableTensorView random(const Dims& shape, DType type = DType::bf16, float center = 0);
  /// int32 below `limit`. Any `limit` in a row differ, unless it is a multiple of 7.
  MutableTensorView indices(const Dims& shape, int limit);
  MutableTensorView list(std::initializer_list<int> values);
  /// Every bit is set, which is NaN, so an element that is never written shows.
  MutableTensorView output(const Dims& shape, DType type = DType::bf16);

  /// What the tensors leave.
  [[nodiscard]] Workspace workspace() const { return {base_ + used_, capacity - used_}; }
  [[nodiscard]] std::span<u8> image() { return image_; }

  /// Describes the elements that are not `expected`'s, in inputs too. It is empty if there are none.
  ///
  /// A `tolerance` of 0 asks for equal bits. Any other is relative to the sum of an element's magnitude and its
  /// tensor's root mean square.
  [[nodiscard]] std::string difference(const Tensors& expected, float tolerance) const;

 private:
  [[nodiscard]] std::size_t offset_of(const TensorView& view) const {
    return static_cast<const u8*>(view.data) - base_;
  }

  std::vector<u8> image_ = std::vector<u8>(capacity, 0xFF);
  Device device_;
  u8* base_;
  std::size_t used_ = 0;
  std::vector<TensorView> views_;
  std::mt19937 engine_;
};

}  // namespace samebits::trials
