// Prints, as JSON, the microseconds that a warm C++ call takes on the host: checks, planning, tensor maps and launch.
// Most of that is the driver's, and hosts differ, so it also prints the time of a launch alone.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "ops/repack/gpu/config.h"
#include "runtime/gpu.h"
#include "samebits/samebits.h"
#include "support/gpu_memory.h"

namespace samebits {
namespace {

// A batch is far shorter than the driver's launch queue, so no call in it waits for the GPU.
constexpr int calls_per_batch = 100;
constexpr int batches = 201;

double median_microseconds(Stream stream, const auto& call) {
  call();
  std::vector<double> times(batches);
  for (double& time : times) {
    synchronize(Device::cuda(), stream);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls_per_batch; ++i) call();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls_per_batch;
  }
  synchronize(Device::cuda(), stream);
  std::ranges::sort(times);
  return times[batches / 2];
}

/// A copy of no elements.
double launch_microseconds(Stream stream) {
  const runtime::Gpu gpu(0, stream);
  const runtime::Function function = gpu.function(ops::repack::Config{1});
  const ops::repack::Params nothing;
  return median_microseconds(stream, [&] { gpu.launch(function, {.threads = ops::repack::threads}, &nothing); });
}

void run() {
  const runtime::Gpu context(0, nullptr);  // current throughout, as in a program that uses the CUDA runtime
  Stream stream = nullptr;
  test::ExtraCalls().create_stream(&stream, 0);
  const Execution execution = {.stream = stream};

  constexpr i64 size = 512;
  const test::GpuVector<u16> in(std::vector<u16>(size * size, 0));
  const test::GpuVector<u16> out(std::vector<u16>(size * size, 0));
  const MutableTensorView matrix(in.data(), DType::bf16, {size, size}, Device::cuda());
  const MutableTensorView product(out.data(), DType::bf16, matrix.shape, Device::cuda());
  const MutableTensorView qkv(in.data(), DType::bf16, {1, size, 4, size / 4}, Device::cuda());
  const MutableTensorView attended(out.data(), DType::bf16, qkv.shape, Device::cuda());

  const double gemm_us = median_microseconds(stream, [&] { gemm(matrix, matrix, product, {}, execution); });
  const double attention_us =
      median_microseconds(stream, [&] { attention(qkv, qkv, qkv, attended, {.causal = true}, execution); });
  std::cout << R"({"gpu": ")" << driver_info().gpus[0].name << R"(", "gemm_us": )" << gemm_us << R"(, "attention_us": )"
            << attention_us << R"(, "launch_us": )" << launch_microseconds(stream) << "}\n";
}

}  // namespace
}  // namespace samebits

int main() try { samebits::run(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
