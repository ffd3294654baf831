// The library's version, and what it finds on this machine.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/execution.h"
#include "samebits/tensor.h"

namespace samebits {

/// The release, such as "0.1.0".
std::string_view version();

/// A result's bits change only when this number does.
inline constexpr int numerics_version = 3;

struct GpuInfo {
  int index = 0;
  std::string name;
  int major = 0;  ///< the compute capability
  int minor = 0;
  int sms = 0;
  std::int64_t memory_bytes = 0;
  bool supported = false;  ///< the library has kernels for it
  std::string arch = {};   ///< whose kernels it runs, such as "sm_90a" or "sm_80"
  std::string code = {};  ///< what they are compiled for: `arch`, or PTX such as "compute_80" if that is an older GPU's
  std::string error = {};  ///< why it is not supported
};

/// An architecture that has kernels.
struct ArchitectureInfo {
  std::string name;  ///< such as "sm_90a"
  int major = 0;     ///< the compute capability
  int minor = 0;
  bool tested = false;    ///< its kernels have been run on such a GPU
  bool portable = false;  ///< they are the portable back end's
};

std::vector<ArchitectureInfo> architectures();

struct DriverInfo {
  std::string version;  ///< the newest CUDA that it runs, such as "13.0"; empty if there is no usable driver
  std::vector<GpuInfo> gpus;
  std::string error;  ///< why there is none
};

struct NvrtcInfo {
  std::string version;  ///< such as "13.0"; empty if there is no usable NVRTC
  std::string path;
  std::string error;  ///< why there is none
};

struct CpuInfo {
  int threads = 0;
  std::string instruction_set;  ///< what the CPU back end uses here: "avx2" or "portable"
};

/// These report what is missing, and don't throw for it. None creates a CUDA context.
DriverInfo driver_info();
NvrtcInfo nvrtc_info();
CpuInfo cpu_info();

/// Where compiled kernels are kept. Empty if the environment names no such place.
std::string cache_folder();

/// A folder to search for NVRTC before the system's. `SAMEBITS_NVRTC` overrides it, and it has no effect once NVRTC is
/// loaded.
void set_nvrtc_hint(std::string_view folder);

/// Sets a function that a long call on the CPU runs on its caller's thread, ten times a second; null removes it. If the
/// function throws, the call stops and passes the exception on, with its outputs and states partly written.
void set_interrupt_check(void (*check)());

/// How many kernels this process has compiled. Those read from the disk cache don't count.
std::int64_t compile_count();

/// Waits for the work queued on a GPU's stream. It serves callers that have no CUDA runtime of their own to ask.
void synchronize(Device device, Stream stream = nullptr);

}  // namespace samebits
