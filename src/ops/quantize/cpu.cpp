#include <bit>

#include "cpu/formats.h"
#include "ops/quantize/problem.h"
#include "ops/quantize/spec.h"

namespace samebits::ops::quantize {
namespace {

constexpr int cpu_run_length = 4096;
constexpr i64 least_threaded_elements = 1 << 16;

// The types are template arguments so that the conversions fold to a few instructions.

template <DType From>
float measure(const TensorView& x) {
  const Walk walk = plan_walk(x.shape, x.strides, x.strides);
  const i64 runs = walk.runs(cpu_run_length);
  const i64 stride = walk.inner().from_stride;
  u32 largest = 0;
#pragma omp parallel for reduction(max : largest) if (x.elements() >= least_threaded_elements)
  for (i64 index = 0; index < runs; ++index) {
    const Run run = walk.run(index, cpu_run_length);
    for (int i = 0; i < run.length; ++i) {
      largest = greater(largest, finite_magnitude(std::bit_cast<u32>(cpu::load(x.data, From, run.from + i * stride))));
    }
  }
  return std::bit_cast<float>(largest);
}

template <DType From, DType To>
[[gnu::flatten]] void convert_run(const void* from, void* to, Axis inner, Run run, float scale) {
  for (int i = 0; i < run.length; ++i) {
    const float value = cpu::load(from, From, run.from + i * inner.from_stride);
    cpu::store(to, To, run.to + i * inner.to_stride, rescaled(value, scale, To));
  }
}

template <DType From, DType To>
void convert(const Problem& problem) {
  float scale = problem.scale.on_device != nullptr ? *problem.scale.on_device : problem.scale.number;
  if (problem.measured) scale = scale_for(measure<From>(problem.from), To);
  if (problem.scale_out != nullptr) *problem.scale_out = scale;

  const Walk walk = plan_walk(problem.from.shape, problem.from.strides, problem.to.strides);
  const i64 runs = walk.runs(cpu_run_length);
#pragma omp parallel for if (problem.from.elements() >= least_threaded_elements)
  for (i64 index = 0; index < runs; ++index) {
    convert_run<From, To>(problem.from.data, problem.to.data, walk.inner(), walk.run(index, cpu_run_length), scale);
  }
}

template <DType From>
void convert_to_fp8(const Problem& problem) {
  problem.to.dtype == DType::e4m3 ? convert<From, DType::e4m3>(problem) : convert<From, DType::e5m2>(problem);
}

}  // namespace

void run_cpu(const Problem& problem) {
  switch (problem.from.dtype) {
    case DType::bf16: convert_to_fp8<DType::bf16>(problem); break;
    case DType::f16: convert_to_fp8<DType::f16>(problem); break;
    case DType::f32: convert_to_fp8<DType::f32>(problem); break;
    case DType::e4m3: convert<DType::e4m3, DType::f32>(problem); break;
    default: convert<DType::e5m2, DType::f32>(problem);
  }
}

}  // namespace samebits::ops::quantize
