#pragma once

#include <cstddef>
#include <vector>

#include "ops/scan/gpu/config.h"
#include "samebits/scan.h"

namespace samebits::ops::scan {

/// A checked call. `params` has all but the board and the counts of tiles.
struct Problem {
  Arithmetic arithmetic;
  Params params;
  bool keyed = false;
  bool segmented = false;

  [[nodiscard]] i64 elements() const { return params.layout.rows * params.layout.length(); }
};

/// These check devices, types, shapes and options, and look at no pointer.
void check_input(const TensorView& x, const ScanOptions& options);
Problem describe(const TensorView& x, const MutableTensorView& out, const ScanOptions& options);

void run_cpu(const Problem& problem);

std::size_t gpu_workspace_bytes(const Problem& problem);
std::vector<Kernel> gpu_kernels(const Problem& problem);
/// The problem is not empty, and the workspace is large enough.
void run_gpu(const Problem& problem, int gpu_index, const Execution& execution);

Kernel kernel_of(const Config& config);
Kernel kernel_of(const PrepareConfig& config);
Kernel kernel_of(const ColumnsConfig& config);

}  // namespace samebits::ops::scan
