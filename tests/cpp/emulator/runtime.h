// Brings a public call to the emulated chip. A program that links runtime.cpp has its `runtime::Gpu` in place of the
// library's, and host memory serves as the device's.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "emulator/chip.h"
#include "samebits/tensor.h"

namespace samebits::emulated {

using Launcher = std::function<void(const void* params)>;

/// The program defines this: the kernels that it has instantiated, by name.
extern std::map<std::string, Launcher> kernels;

template <class Params>
Launcher launcher(void (*kernel)(Params)) {
  return [kernel](const void* params) { kernel(*static_cast<const Params*>(params)); };
}

auto entry(const auto& config, auto* kernel) { return std::pair(runtime::kernel_of(config).name, launcher(kernel)); }

/// Labels host tensors as the GPU's.
template <class Void>
void to_gpu(BasicTensorView<Void>& view) {
  view.device = Device::cuda();
}

template <class View>
void to_gpu(std::optional<View>& view) {
  if (view) to_gpu(*view);
}

inline void to_gpu(Operand& operand) {
  to_gpu(operand.data);
  to_gpu(operand.scale);
  to_gpu(operand.global_scale);
}

template <class... Tensors>
  requires(sizeof...(Tensors) > 1)
void to_gpu(Tensors&... tensors) {
  (to_gpu(tensors), ...);
}

/// A call's workspace.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes) : lines_(bytes / sizeof(Line) + 1), bytes_(bytes) {}
  Execution execution() { return {.workspace = {lines_.data(), bytes_}}; }

 private:
  struct alignas(256) Line {
    u8 bytes[256];
  };
  std::vector<Line> lines_;
  std::size_t bytes_;
};

}  // namespace samebits::emulated
