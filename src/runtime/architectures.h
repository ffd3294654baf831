// The device table: every architecture that has kernels, and what planners may ask of it. A new one is a row.
#pragma once

#include <string>
#include <string_view>

#include "common/base.h"

namespace samebits::runtime {

/// Architectures of one family share their kernels, which lie in an operator's folder of that name.
enum class Family : u8 {
  sm80,   // the portable back end: mma.sync and cp.async, and neither TMA nor clusters, even where the GPU has them
  sm90,   // wgmma
  sm100,  // tcgen05
};
inline constexpr int families = 3;

struct Architecture {
  std::string_view name;  // as NVRTC takes it
  int major;              // the compute capability
  int minor;
  std::string_view gpus;
  Family family;
  u16 shared_kib;  // that one block may have
  int most_sms;    // that a call uses. Workspaces are sized for it.
  int l2_mib;
  int oldest_nvrtc;      // that knows the name, as CUDA numbers its versions: 13040 is 13.4
  bool launch_control;   // cluster launch control (CLC), and launches that mix two cluster shapes
  bool fused_row_max;    // tcgen05.ld.red
  bool double_k;         // an MMA of FP8 or FP4 can take 64 bytes of K
  bool small_map_fault;  // the driver's tensor maps of small tensors need mending
  bool tested;           // its kernels have been run on such a GPU

  [[nodiscard]] constexpr bool portable() const { return family == Family::sm80; }
  [[nodiscard]] constexpr bool has_pdl() const { return major >= 9; }
};

// The portable rows ascend by compute capability. The first three have as many SMs as an H100, which can run them, and
// sm_103 has as many as a Rubin, which runs it by default.
// clang-format off
inline constexpr Architecture architectures[] = {
    //                                                                              launch fused  double map
    // name            GPUs                    family         KiB  SMs  L2   NVRTC  ctrl   max    K      fault  tested
    {"sm_90a",  9,  0, "H100, H200",           Family::sm90,  227, 144, 50,  13000, false, false, false, false, true},
    {"sm_100a", 10, 0, "B200, GB200",          Family::sm100, 227, 160, 126, 13000, true,  false, false, true,  false},
    {"sm_103a", 10, 3, "B300, GB300",          Family::sm100, 227, 160, 126, 13000, true,  true,  false, true,  false},
    {"sm_107a", 10, 7, "Rubin",                Family::sm100, 227, 224, 126, 13040, true,  true,  true,  false, false},
    {"sm_80",   8,  0, "A100, A30",            Family::sm80,  163, 144, 40,  13000, false, false, false, false, false},
    {"sm_86",   8,  6, "A10, A40, RTX 30",     Family::sm80,  99,  144, 6,   13000, false, false, false, false, false},
    {"sm_89",   8,  9, "L4, L40S, RTX 40",     Family::sm80,  99,  144, 96,  13000, false, false, false, false, false},
    {"sm_100",  10, 0, "B200, GB200",          Family::sm80,  227, 160, 126, 13000, false, false, false, false, false},
    {"sm_103",  10, 3, "B300, GB300",          Family::sm80,  227, 224, 126, 13000, false, false, false, false, false},
    {"sm_120",  12, 0, "RTX 50, RTX PRO 6000", Family::sm80,  99,  192, 128, 13000, false, false, false, false, false},
    {"sm_121",  12, 1, "GB10",                 Family::sm80,  99,  48,  24,  13000, false, false, false, false, false},
};
// clang-format on

inline constexpr const Architecture& hopper = architectures[0];

/// Throws `Kind::value` if there is no such row.
const Architecture& architecture_named(std::string_view name);

/// What decides which kernels a GPU runs.
struct Capability {
  int major;
  int minor;
  int shared_bytes;  // that one block may have
};

/// The kernels that a GPU runs.
struct Target {
  const Architecture* arch;
  bool from_ptx;  // the row is an older GPU's, so the driver makes the machine code

  /// What NVRTC compiles for, such as "sm_90a" or "compute_80".
  [[nodiscard]] std::string code() const;
};

/// Follows `SAMEBITS_ARCH` and `SAMEBITS_ALLOW_UNTESTED`. If there are no kernels, it throws with a message about
/// `gpu`.
Target target_of(std::string_view gpu, const Capability& capability);

}  // namespace samebits::runtime
