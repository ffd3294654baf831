#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "layer.h"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
auto upload(const std::vector<T>& host) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, host.size() * sizeof(T)));
  std::unique_ptr<T, decltype(&cudaFree)> owner(static_cast<T*>(memory), cudaFree);
  check(cudaMemcpy(memory, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  return owner;
}

}  // namespace

int main() try {
  if (const auto gpus = samebits::driver_info().gpus; gpus.empty() || !gpus[0].supported) {
    std::cout << "skipped: no supported GPU\n";
    return 77;
  }
  std::vector<float> result(std::size_t{tokens} * width);
  const auto x = upload(make_x());
  const auto weight = upload(make_weight());
  const auto hidden = upload(std::vector<Bf16>(result.size()));
  const auto out = upload(result);

  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  run_layer(x.get(), weight.get(), hidden.get(), out.get(), samebits::Device::cuda(0), stream);
  check(cudaMemcpyAsync(result.data(), out.get(), result.size() * sizeof(float), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  return report(result);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
