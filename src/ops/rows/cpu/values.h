// A row on the host, in FP32.
#pragma once

#include <functional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/machine.h"
#include "ops/rows/spec.h"

namespace samebits::ops::rows {

using Values = std::vector<float>;

#ifdef __x86_64__
/// Compiles `work` a second time, where an FMA is an instruction and not a call.
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(const auto& work) { work(); }
#else
void with_avx2(const auto& work) { work(); }
#endif

/// Sets `values[i]` to `value(i)`.
void compute(Values& values, const auto& value) {
  const auto work = [&] {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = value(i);
  };
  cpu::has_avx2() ? with_avx2(work) : work();
}

/// Calls `visit` with `kind` as a constant.
void with_kind(ActivationKind kind, const auto& visit) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    ((static_cast<int>(kind) == I ? visit(std::integral_constant<ActivationKind, ActivationKind{I}>()) : void()), ...);
  }(std::make_integer_sequence<int, static_cast<int>(ActivationKind::geglu_tanh) + 1>());
}

Values read(const Tensor& tensor, const Row& row, int length, int first = 0, int step = 1);
void write(const Tensor& tensor, const Row& row, const Values& values, int first = 0, int step = 1);

/// Short rows go to a thread in groups.
void for_each_row(const Batch& batch, const std::function<void(const Row&)>& work);

/// Cuts rows into pieces, between which a call can be interrupted.
void for_each_piece(const Batch& batch, const std::function<void(const Row&, int first, int count)>& work);

float tree_sum(Values terms);

Softmax softmax_of(const Values& x, float temperature);
Values weights_of(std::span<const float> x, const Softmax& softmax);
float sum_of_weights(std::span<const float> x, const Softmax& softmax);

}  // namespace samebits::ops::rows
