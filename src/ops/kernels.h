// Each operator's part of the representative set: every kernel template of its own, with each option at least once.
#pragma once

#include <vector>

#include "runtime/architectures.h"
#include "samebits/kernels.h"

namespace samebits::ops {

// clang-format off
namespace gemm { void add_representatives(std::vector<Kernel>& kernels); }
namespace gemm { void add_sm100_representatives(std::vector<Kernel>& kernels); }
namespace moe { void add_representatives(std::vector<Kernel>& kernels); }
namespace attention { void add_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch); }
namespace gdn { void add_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch); }
namespace conv { void add_representatives(std::vector<Kernel>& kernels); }
namespace quantize { void add_representatives(std::vector<Kernel>& kernels); }
namespace repack { void add_representatives(std::vector<Kernel>& kernels); }
namespace rows { void add_representatives(std::vector<Kernel>& kernels); }
namespace scan { void add_representatives(std::vector<Kernel>& kernels); }
// clang-format on

}  // namespace samebits::ops
