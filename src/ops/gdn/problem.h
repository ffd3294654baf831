#pragma once

#include <cstddef>
#include <vector>

#include "ops/gdn/common/config.h"
#include "samebits/gdn.h"

namespace samebits::ops::gdn {

enum class Form : u8 { decode, prefill };

void run_cpu(const Operands& operands, Form form);
void run_gpu(const Operands& operands, Form form, const GdnTuning& tuning, int device, const Execution& execution);
std::size_t prefill_workspace_bytes(const Operands& operands);
std::vector<Kernel> gpu_kernels(const Operands& operands, Form form);

Kernel kernel_of(const DecodeConfig& config);
Kernel kernel_of(const SolveConfig& config);
Kernel kernel_of(const SweepConfig& config);

}  // namespace samebits::ops::gdn
