// The device table: every architecture that has kernels, and what planners may ask of it. A new one is a row.
#pragma once

#include <string_view>

#include "common/base.h"
#include "device/core/layout.h"

namespace samebits::runtime {

/// The instructions that multiply matrices. Each has kernels of its own.
enum class TensorCore : u8 { wgmma, tcgen05 };

struct Architecture {
  std::string_view name;  // as NVRTC takes it
  int major;              // the compute capability
  int minor;
  std::string_view gpus;
  TensorCore tensor_core;
  int shared_bytes;     // that one block may have
  bool packed_fma;      // fma.rn.f32x2
  bool launch_control;  // a running cluster can take over one that has not started, and a launch can mix two shapes
  bool fused_row_max;   // tcgen05.ld.red
  bool tested;          // its kernels have been run. The others need the opt-in.

  [[nodiscard]] constexpr bool has_tcgen05() const { return tensor_core == TensorCore::tcgen05; }
};

// clang-format off
inline constexpr Architecture architectures[] = {
    //                                                                            packed launch fused
    // name     capability            tensor core          shared memory          FMA    control max   tested
    {"sm_90a",  9,  0, "H100, H200",  TensorCore::wgmma,   core::sm90_shared_bytes,  false, false, false, true},
    {"sm_100a", 10, 0, "B200, GB200", TensorCore::tcgen05, core::sm100_shared_bytes, true,  true,  false, false},
    {"sm_103a", 10, 3, "B300, GB300", TensorCore::tcgen05, core::sm100_shared_bytes, true,  true,  true,  false},
};
// clang-format on

inline constexpr const Architecture& hopper = architectures[0];

/// Throws `Kind::value` if there is no such row.
const Architecture& architecture_named(std::string_view name);

/// Whether there is a row for this compute capability, and it is tested or the user has opted in.
bool can_run(int major, int minor);

/// The row of a GPU that `can_run`. For any other it throws `Kind::unsupported`, with a message about `gpu`.
const Architecture& architecture_to_run(std::string_view gpu, int major, int minor);

/// Throws `Kind::unsupported` unless `arch` has wgmma. `what` is the operator, or the feature of one, that needs it.
void require_wgmma(const Architecture& arch, std::string_view what);

}  // namespace samebits::runtime
