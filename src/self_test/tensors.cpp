#include "self_test/tensors.h"

#include <cmath>
#include <cstring>

#include "cpu/formats.h"
#include "samebits/text.h"

namespace samebits::trials {
namespace {

constexpr std::size_t alignment = 256;

double root_mean_square(const u8* data, DType type, i64 count) {
  double squares = 0;
  for (i64 i = 0; i < count; ++i) squares += std::pow(cpu::load(data, type, i), 2);
  return std::sqrt(squares / static_cast<double>(count));
}

std::vector<i64> wrong_elements(const u8* found, const u8* expected, DType type, i64 count, float tolerance) {
  const bool may_differ = tolerance > 0 && (is_16_bit(type) || type == DType::f32);
  const double typical = may_differ ? root_mean_square(expected, type, count) : 0;
  const auto is_close = [&](i64 i) {
    const double right = cpu::load(expected, type, i);
    return std::abs(cpu::load(found, type, i) - right) <= tolerance * (std::abs(right) + typical);
  };
  const int bytes = size_of(type);
  std::vector<i64> wrong;
  for (i64 i = 0; i < count; ++i) {
    const bool is_same = std::memcmp(found + i * bytes, expected + i * bytes, bytes) == 0;
    if (!is_same && !(may_differ && is_close(i))) wrong.push_back(i);
  }
  return wrong;
}

}  // namespace

MutableTensorView Tensors::output(const Dims& shape, DType type) {
  const MutableTensorView view(base_ + used_, type, shape, device_);
  used_ += round_up<std::size_t>(view.elements() * size_of(type), alignment);
  if (used_ > capacity) fail(Error::Kind::runtime, "a trial's tensors take more than ", capacity, " bytes");
  views_.emplace_back(view);
  return view;
}

MutableTensorView Tensors::random(const Dims& shape, DType type, float center) {
  const MutableTensorView view = output(shape, type);
  const int bits = cpu::encoding_of(type).fraction_bits;
  for (i64 i = 0; i < view.elements(); ++i) {
    const int odd = static_cast<int>(engine_() >> (31 - bits) | 1) - (1 << bits);
    cpu::store(&image_[offset_of(view)], type, i, center + std::ldexp(static_cast<float>(odd), -bits));
  }
  return view;
}

MutableTensorView Tensors::indices(const Dims& shape, int limit) {
  const MutableTensorView view = output(shape, DType::i32);
  for (int i = 0; i < view.elements(); ++i) {
    const int index = (7 * i + 3) % limit;
    std::memcpy(&image_[offset_of(view) + i * sizeof index], &index, sizeof index);
  }
  return view;
}

MutableTensorView Tensors::list(std::initializer_list<int> values) {
  const MutableTensorView view = output({std::ssize(values)}, DType::i32);
  std::memcpy(&image_[offset_of(view)], values.begin(), values.size() * sizeof(int));
  return view;
}

std::string Tensors::difference(const Tensors& expected, float tolerance) const {
  for (const TensorView& view : views_) {
    const std::size_t offset = offset_of(view);
    const std::vector<i64> wrong =
        wrong_elements(&image_[offset], &expected.image_[offset], view.dtype, view.elements(), tolerance);
    if (wrong.empty()) continue;
    return concat(wrong.size(), " of the ", view.elements(), " elements of a tensor of ", view.dtype, ' ', view.shape,
                  " differ from the CPU back end's, from element ", wrong.front(), " on");
  }
  return {};
}

}  // namespace samebits::trials
