// The device table: every architecture that has kernels, and what planners may ask of it. A new one is a row.
#pragma once

#include <string_view>

#include "common/base.h"

namespace samebits::runtime {

/// Architectures of one family share their kernels, which lie in an operator's folder of that name.
enum class Family : u8 {
  sm90,   // wgmma
  sm100,  // tcgen05
};
inline constexpr int families = 2;

struct Architecture {
  std::string_view name;  // as NVRTC takes it
  int major;              // the compute capability
  int minor;
  std::string_view gpus;
  Family family;
  u16 shared_kib;  // that one block may have
  int most_sms;    // on a whole chip. Workspaces are sized for it.
  int l2_mib;
  bool launch_control;  // cluster launch control (CLC), and launches that mix two cluster shapes
  bool fused_row_max;   // tcgen05.ld.red
  bool tested;          // its kernels have been run. The others need the opt-in.
};

// clang-format off
inline constexpr Architecture architectures[] = {
    //                                               shared          launch  fused
    // name     capability            family         memory SMs  L2  control max    tested
    {"sm_90a",  9,  0, "H100, H200",  Family::sm90,  227,   144, 50,  false, false, true},
    {"sm_100a", 10, 0, "B200, GB200", Family::sm100, 227,   160, 126, true,  false, false},
    {"sm_103a", 10, 3, "B300, GB300", Family::sm100, 227,   160, 126, true,  true,  false},
};
// clang-format on

inline constexpr const Architecture& hopper = architectures[0];

/// Throws `Kind::value` if there is no such row.
const Architecture& architecture_named(std::string_view name);

/// Whether there is a row for this compute capability, and it is tested or the user has opted in.
bool can_run(int major, int minor);

/// The row of a GPU that `can_run`. For any other it throws `Kind::unsupported`, with a message about `gpu`.
const Architecture& architecture_to_run(std::string_view gpu, int major, int minor);

}  // namespace samebits::runtime
