// What a plan needs to run on a GPU. Everything here is thread-safe, and legal during graph capture.
#pragma once

#include <array>
#include <optional>

#include "common/base.h"
#include "runtime/architectures.h"
#include "runtime/kernel_of.h"
#include "samebits/execution.h"

namespace samebits::runtime {

/// What planners know of a GPU. Tests make these up.
struct GpuTraits {
  int sms = 0;
  i64 l2_bytes = 0;
  std::optional<int> clusters_of_4 = {};  // that can run at once, if someone has asked `resident_clusters`
  const Architecture* arch = &hopper;

  /// The same GPU, held to `Execution::max_sms`.
  [[nodiscard]] GpuTraits limited_to(int max_sms) const {
    GpuTraits limited = *this;
    if (max_sms > 0) limited.sms = lesser(sms, max_sms);
    return limited;
  }
};

/// A loaded kernel. It lives as long as the process.
using Function = struct LoadedFunction*;

struct LaunchShape {
  int blocks = 1;  // a multiple of `cluster`
  int threads = 1;
  int cluster = 1;
  int shared_bytes = 0;
  int preferred_cluster = 0;  // if set, a multiple of `cluster` that divides `blocks`, formed wherever there is room
};

/// Makes a GPU's context current on this thread while it lives. Throws `Kind::unsupported` if there is no driver, or
/// if the library has no kernels for that GPU.
class Gpu {
 public:
  Gpu(int index, Stream stream);
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const GpuTraits& traits() const;

  /// A kernel, which is compiled and loaded on first use.
  [[nodiscard]] Function find(KernelKey key) const;
  [[nodiscard]] Function function(const auto& config) const { return find(KernelKey(config)); }

  /// Launches a kernel whose one argument is `*params`. Under PDL it may start while the previous kernel drains, so
  /// every kernel calls `ptx::pdl_wait()` before it writes to global memory or relies on what is there.
  void launch(Function function, const LaunchShape& shape, const void* params) const;

  /// How many clusters of that launch can run at once. A cluster needs SMs that lie together, and chips differ.
  [[nodiscard]] int resident_clusters(Function function, const LaunchShape& shape) const;

  /// Sets one 32-bit word to 0, in stream order.
  void zero_word(void* address) const;

  /// Describes `view` to the TMA unit. Boxes of `box` elements land in shared memory in rows of `box[3]` elements,
  /// swizzled over that width: 32, 64 or 128 bytes. What lies outside the view reads as zero and is never written.
  /// A miss in L2 fetches `l2_fetch_bytes`: 128 or 256. The view is not empty, and `tma_can_address(view)` holds.
  [[nodiscard]] TensorMap tensor_map(const View4& view, const std::array<int, 4>& box, int l2_fetch_bytes = 128) const;

 private:
  struct State;
  State* state_;
  int index_;
  Stream stream_;
  bool pushed_context_ = false;
};

/// Whether the last axis is dense, and every row is aligned to 16 bytes. Axes of extent 1 may have any stride.
inline bool tma_can_address(const View4& view) {
  constexpr i64 stride_limit = i64{1} << 40;
  bool ok = reinterpret_cast<u64>(view.data) % 16 == 0 && (view.stride[3] == 1 || view.shape[3] <= 1);
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] <= 1) continue;
    const i64 bytes = view.stride[axis] * size_of(view.dtype);
    ok = ok && bytes >= 0 && bytes % 16 == 0 && bytes < stride_limit;
  }
  return ok;
}

}  // namespace samebits::runtime
