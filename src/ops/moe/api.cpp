// The public functions: check everything, then sort, multiply twice, and sum.
#include <algorithm>
#include <memory>

#include "common/checks.h"
#include "ops/moe/problem.h"

namespace samebits {
namespace {

using ops::moe::CheckedProducts;
using ops::moe::describe;
using ops::moe::Problem;
using ops::moe::Product;

std::size_t workspace_bytes(const Problem& problem, const CheckedProducts& products, const MutableTensorView& out) {
  const std::size_t bytes = problem.scratch_bytes + products.workspace_bytes();
  return problem.device().is_cuda() && out.elements() > 0 ? bytes : 0;
}

/// `execution` has the workspace that is left for the products.
void run(const Problem& problem, const CheckedProducts& products, const Execution& execution) {
  const bool on_gpu = problem.device().is_cuda();
  if (problem.sort.pairs.count() > 0) {
    on_gpu ? sort_gpu(problem, execution) : sort_cpu(problem);
    products.gate_up.run(execution, {.queue = problem.sort.queues});
    const bool followed = problem.gate_up.out.elements() > 0;  // or the sort's is still the last launch
    products.down.run(execution, {.queue = problem.sort.queues + 1, .settled = followed});
  }
  on_gpu ? sum_gpu(problem, execution) : sum_cpu(problem);
}

}  // namespace

void moe(const Operand& x, const Experts& experts, const Routing& routing, const MutableTensorView& out,
         const MoeOptions& options, const Execution& execution) {
  // A misaligned workspace is refused below, and must not change the size that is asked for.
  const bool usable = out.device.is_cuda() && reinterpret_cast<u64>(execution.workspace.data) % 16 == 0;
  auto* workspace = usable ? static_cast<std::byte*>(execution.workspace.data) : nullptr;
  const Problem problem = describe(x, experts, routing, out, options, workspace);
  const CheckedProducts products(problem);
  const std::size_t needed = workspace_bytes(problem, products, out);

  check::Footprint memory;
  memory.reads("x", "x.scale", x);
  memory.reads("w_gate_up", "w_gate_up.scale", experts.gate_up);
  memory.reads("w_down", "w_down.scale", experts.down);
  memory.reads({"expert_ids", routing.ids});
  memory.reads({"expert_weights", routing.weights});
  memory.reads("gate_up_bias", options.gate_up_bias);
  memory.reads("down_bias", options.down_bias);
  if (const auto* scale = std::get_if<TensorView>(&options.hidden_scale)) memory.reads({"hidden_scale", *scale});
  memory.writes({"out", out});
  memory.runs_with(execution, needed);
  if (out.elements() == 0) return;

  if (out.device.is_cuda()) {
    Execution rest = execution;
    rest.workspace = {workspace + problem.scratch_bytes, needed - problem.scratch_bytes};
    run(problem, products, rest);
  } else {
    const auto scratch = std::make_unique_for_overwrite<std::byte[]>(problem.scratch_bytes);
    const Problem placed = describe(x, experts, routing, out, options, scratch.get());
    run(placed, CheckedProducts(placed), {});
  }
}

std::size_t moe_workspace_bytes(const Operand& x, const Experts& experts, const Routing& routing,
                                const MutableTensorView& out, const MoeOptions& options) {
  const Problem problem = describe(x, experts, routing, out, options, nullptr);
  return workspace_bytes(problem, CheckedProducts(problem), out);
}

std::vector<Kernel> moe_kernels(const Operand& x, const Experts& experts, const Routing& routing,
                                const MutableTensorView& out, const MoeOptions& options, std::string_view arch) {
  const Problem problem = describe(x, experts, routing, out, options, nullptr);
  static_cast<void>(CheckedProducts(problem));  // for its refusals, which name this call's arguments
  std::vector<Kernel> kernels = gpu_kernels(problem);
  for (const Product* product : {&problem.gate_up, &problem.down}) {
    for (Kernel& kernel :
         grouped_gemm_kernels(product->a, product->b, problem.groups, product->out, product->options, arch)) {
      if (std::ranges::find(kernels, kernel) == kernels.end()) kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

}  // namespace samebits
