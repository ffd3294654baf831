#pragma once

#include "ops/operation.h"
#include "ops/scan/common/config.h"
#include "samebits/scan.h"

namespace samebits::ops::scan {

/// A checked call. `params` has all but the tile states and the counts of tiles.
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

namespace gpu {
/// The problem may be empty.
void plan(const Problem& problem, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::scan
