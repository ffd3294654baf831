#include "cpu/machine.h"
#include "cpu/threads.h"
#include "runtime/driver.h"
#include "runtime/gpu.h"
#include "runtime/nvrtc.h"
#include "samebits/runtime.h"

namespace samebits {

std::string_view version() { return SAMEBITS_VERSION; }

std::vector<ArchitectureInfo> architectures() {
  std::vector<ArchitectureInfo> all;
  for (const runtime::Architecture& arch : runtime::architectures) {
    all.push_back({std::string(arch.name), arch.major, arch.minor, arch.tested, arch.portable()});
  }
  return all;
}

DriverInfo driver_info() try {
  DriverInfo info;
  info.version = runtime::cu::version();
  for (int index = 0; index < runtime::cu::device_count(); ++index) info.gpus.push_back(runtime::cu::describe(index));
  return info;
} catch (const Error& error) {
  return {.version = {}, .gpus = {}, .error = error.what()};
}

NvrtcInfo nvrtc_info() try {
  const runtime::nvrtc::Compiler& compiler = runtime::nvrtc::compiler();
  return {.version = compiler.version, .path = compiler.library.path(), .error = {}};
} catch (const Error& error) {
  return {.version = {}, .path = {}, .error = error.what()};
}

CpuInfo cpu_info() {
  return {.threads = cpu::thread_limit(), .instruction_set = cpu::has_avx2() ? "avx2" : "portable"};
}

void synchronize(Device device, Stream stream) {
  if (!device.is_cuda()) return;
  const runtime::Gpu gpu(device.index, stream);
  runtime::cu::driver().stream_synchronize(stream);
}

}  // namespace samebits
