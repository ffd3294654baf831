// Kernels are compiled on first use and cached on disk. These calls do it ahead of time, and need no GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace samebits {

/// What the operators' lists of kernels are for, unless they are given another architecture.
inline constexpr std::string_view default_arch = "sm_90a";

/// One instantiation of a kernel template.
struct Kernel {
  std::string name;        ///< unique, and safe as a file name
  std::string header;      ///< the embedded source that defines the template
  std::string expression;  ///< the instantiation, with its `Config`

  friend bool operator==(const Kernel&, const Kernel&) = default;
};

struct CompiledKernel {
  std::string cubin;    ///< or PTX
  std::string log;      ///< the compiler's report: registers, spills and warnings
  bool cached = false;  ///< it came from the disk cache
};

/// Compiles `kernel` for an architecture such as "sm_90a" and stores it in the disk cache, unless it is there already.
/// For a name such as "compute_80" the result is PTX.
CompiledKernel compile(const Kernel& kernel, std::string_view arch);

/// A set that covers every kernel template, and each of its options at least once.
std::vector<Kernel> representative_kernels(std::string_view arch);

}  // namespace samebits
