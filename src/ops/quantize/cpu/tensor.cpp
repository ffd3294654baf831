#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/formats.h"
#include "cpu/machine.h"
#include "cpu/threads.h"
#include "ops/quantize/cpu/types.h"
#include "ops/quantize/problem.h"
#include "ops/quantize/spec.h"

namespace samebits::ops::quantize {
namespace {

/// Shares a walk's runs among threads, in tasks of up to `task_elements`.
class Tasks {
 public:
  explicit Tasks(const Walk& walk)
      : walk_(walk), runs_per_task_(greater<i64>(task_elements / walk.inner().extent, 1)) {}

  [[nodiscard]] i64 count() const { return ceil_div(walk_.runs(task_elements), runs_per_task_); }

  /// Calls `visit(task, run, inner axis)`.
  void for_each_run(const auto& visit) const {
    cpu::parallel_for(count(), [&](i64 task) {
      const i64 end = lesser((task + 1) * runs_per_task_, walk_.runs(task_elements));
      for (i64 i = task * runs_per_task_; i < end; ++i) visit(task, walk_.run(i, task_elements), walk_.inner());
    });
  }

 private:
  static constexpr int task_elements = 1 << 15;

  Walk walk_;
  i64 runs_per_task_;
};

// The types are template arguments, and the loops flattened, so that a conversion folds to a few instructions.

template <DType From>
[[gnu::flatten]] u32 measure_run(const void* from, Run run, Axis inner) {
  u32 largest = 0;
  for (int i = 0; i < run.length; ++i) {
    const float value = cpu::load(from, From, run.from + i * inner.from_stride);
    largest = greater(largest, finite_magnitude(std::bit_cast<u32>(value)));
  }
  return largest;
}

template <DType From, DType To>
[[gnu::flatten]] void convert_run(const void* from, void* to, Run run, Axis inner, float scale) {
  for (int i = 0; i < run.length; ++i) {
    const float value = cpu::load(from, From, run.from + i * inner.from_stride);
    cpu::store(to, To, run.to + i * inner.to_stride, rescaled(value, scale, To));
  }
}

template <DType From>
float measure(const TensorView& x) {
  const Tasks tasks(plan_walk(x.shape, x.strides, x.strides));
  std::vector<u32> maxima(greater<i64>(tasks.count(), 1));
  tasks.for_each_run([&](i64 task, Run run, Axis inner) {
    maxima[task] = greater(maxima[task], measure_run<From>(x.data, run, inner));
  });
  return std::bit_cast<float>(std::ranges::max(maxima));
}

float given(const ScaleSource& scale) { return scale.on_device != nullptr ? *scale.on_device : scale.number; }

template <DType From, DType To>
void convert(const Problem& problem) {
  const cpu::IeeeMode mode;
  float scale = given(problem.scale);
  if constexpr (is_fp8(To)) {
    if (problem.measured) scale = scale_for(measure<From>(problem.from), To);
  }
  if (problem.scale_out != nullptr) *problem.scale_out = scale;

  const Tasks tasks(plan_walk(problem.from.shape, problem.from.strides, problem.to.strides));
  tasks.for_each_run([&](i64 /*task*/, Run run, Axis inner) {
    convert_run<From, To>(problem.from.data, problem.to.data, run, inner, scale);
  });
}

}  // namespace

void run_cpu(const Problem& problem) {
  const bool quantizes = is_fp8(problem.to.dtype);
  with_values_type(quantizes ? problem.from.dtype : problem.to.dtype, [&](auto values) {
    with_type<DType::e4m3, DType::e5m2>(quantizes ? problem.to.dtype : problem.from.dtype, [&](auto element) {
      quantizes ? convert<decltype(values)::value, decltype(element)::value>(problem)
                : convert<decltype(element)::value, decltype(values)::value>(problem);
    });
  });
}

void write_global_scale_cpu(const Problem& problem) {
  const cpu::IeeeMode mode;
  with_values_type(problem.from.dtype, [&](auto values) {
    *problem.scale_out =
        problem.measured ? global_scale_for(measure<decltype(values)::value>(problem.from)) : given(problem.scale);
  });
}

}  // namespace samebits::ops::quantize
