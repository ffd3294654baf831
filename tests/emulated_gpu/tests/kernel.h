// Runs a few lines of PTX through the stand-in driver.
#pragma once

#include <string>
#include <vector>

#include "runtime/driver.h"

namespace samebits::emulated::test {

namespace cu = runtime::cu;

/// The body finds its `thread`, `warp` and `block`, the address of `words` words in `out`, that of the thread's word in
/// `own`, and 1 KiB of shared memory at `tile`. `%p`, `%h`, `%r` and `%rd` are its registers.
struct Kernel {
  std::string body;
  u32 threads = 64;
  u32 blocks = 1;
  u32 words = 64;
  u32 dynamic_shared_bytes = 0;
  cu::LaunchAttribute::Id attribute = cu::LaunchAttribute::Id::ignored;
  std::string declarations = {};
  int target = 80;
  /// The bodies of kernels that are launched before it, in the same way.
  std::vector<std::string> earlier = {};

  /// Returns `out`, whose word i starts as i.
  [[nodiscard]] std::vector<u32> run() const;
  /// The message of the error that it ends with, or nothing.
  [[nodiscard]] std::string fault() const;
};

}  // namespace samebits::emulated::test
