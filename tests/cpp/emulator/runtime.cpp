#include "emulator/runtime.h"

#include <cstring>

#include "emulator/tma.h"
#include "self_test/first_use.h"

// The self-test needs a driver, and kernels that the program has not instantiated.
void samebits::trials::require_pass(const runtime::Gpu& /*gpu*/, std::string_view /*name*/) {}

namespace samebits::runtime {

Gpu::Gpu(int index, Stream stream) : state_(nullptr), index_(index), stream_(stream) {}
Gpu::~Gpu() {}  // NOLINT(performance-trivially-destructible)
const GpuTraits& Gpu::traits() const { return emulated::chip.traits; }
void Gpu::zero_word(void* address) const { std::memset(address, 0, 4); }
int Gpu::resident_clusters(Function /*function*/, const LaunchShape& shape) const {
  return traits().sms / shape.cluster;
}

Function Gpu::find(KernelKey key) const {
  const std::string name = key.kernel().name;
  if (!emulated::kernels.contains(name)) throw std::invalid_argument(name + " is not emulated");
  return reinterpret_cast<Function>(&emulated::kernels[name]);
}

void Gpu::launch(Function function, const LaunchShape& shape, const void* params) const {
  emulated::run_grid(shape, [&] { (*reinterpret_cast<emulated::Launcher*>(function))(params); });
}

TensorMap Gpu::tensor_map(const View4& view, const std::array<int, 4>& box, int /*l2_fetch_bytes*/) const {
  return emulated::encode_map(view, box);
}

}  // namespace samebits::runtime
