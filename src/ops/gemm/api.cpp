// The public functions: check everything, then hand the problem to a back end.
#include "common/checks.h"
#include "ops/gemm/problem.h"
#include "samebits/gemm.h"

namespace samebits {
namespace {

bool needs_gpu(const ops::gemm::Problem& problem) {
  return problem.device.is_cuda() && problem.batch() > 0 && problem.m() > 0 && problem.n() > 0;
}

/// Each element of the residual is the one that `out` puts in its place.
bool adds_in_place(const ops::gemm::Problem& problem) {
  if (!problem.residual) return false;
  const View4& residual = *problem.residual;
  for (int axis = 0; axis < 4; ++axis) {
    if (residual.shape[axis] > 1 && residual.stride[axis] != problem.out.stride[axis]) return false;
  }
  return residual.data == problem.out.data && residual.dtype == problem.out.dtype;
}

}  // namespace

void gemm(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options,
          const Execution& execution) {
  const ops::gemm::Problem problem = ops::gemm::describe(a, b, out, options);

  check::Footprint memory;
  memory.reads("a", "a.scale", a);
  memory.reads("b", "b.scale", b);
  memory.reads("bias", options.bias);
  if (!adds_in_place(problem)) memory.reads("residual", options.residual);
  memory.writes({"out", out});
  memory.runs_with(execution, needs_gpu(problem) ? ops::gemm::gpu_workspace_bytes(problem) : 0);

  if (needs_gpu(problem)) {
    ops::gemm::run_gpu(problem, options.tuning, execution);
  } else if (out.elements() > 0) {
    ops::gemm::run_cpu(problem);
  }
}

std::size_t gemm_workspace_bytes(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options) {
  const ops::gemm::Problem problem = ops::gemm::describe(a, b, out, options);
  return needs_gpu(problem) ? ops::gemm::gpu_workspace_bytes(problem) : 0;
}

std::vector<Kernel> gemm_kernels(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options) {
  return ops::gemm::gpu_kernels(ops::gemm::describe(a, b, out, options));
}

}  // namespace samebits
