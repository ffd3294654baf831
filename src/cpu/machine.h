// What the CPU back end takes from the host: its instruction set, and IEEE arithmetic.
#pragma once

#include <cfenv>

namespace samebits::cpu {

/// Whether the code in *_avx2.cpp can run. Those files must emit no inline function that another file emits too, or
/// the linker may pick their copy for everyone. So they call only intrinsics, their own functions and out-of-line ones.
inline bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C too
#else
  return false;
#endif
}

/// Rounds to nearest and keeps subnormals on this thread while it lives, whatever mode the application has set.
class IeeeMode {
 public:
  IeeeMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeMode() { std::fesetenv(&saved_); }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
  std::fenv_t saved_{};
};

}  // namespace samebits::cpu
