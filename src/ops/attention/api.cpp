// The public functions: check everything, then hand the problem to a back end.
#include <variant>

#include "common/checks.h"
#include "ops/attention/mxfp8.h"
#include "ops/attention/problem.h"
#include "samebits/attention.h"

namespace samebits {
namespace {

std::size_t workspace_bytes(const ops::attention::Problem& problem, const AttentionTuning& tuning) {
  return problem.device.is_cuda() ? ops::attention::gpu_workspace_bytes(problem, tuning) : 0;
}

}  // namespace

void attention(const Operand& q, const Operand& k, const Operand& v, const MutableTensorView& out,
               const AttentionOptions& options, const Execution& execution) {
  ops::attention::Problem problem = ops::attention::describe(q, k, v, out, options);
  ops::attention::Widening widening(q, k, v);

  check::Footprint memory;
  memory.reads("q", "q.scale", q);
  memory.reads("k", "k.scale", k);
  memory.reads("v", "v.scale", v);
  memory.reads("sinks", options.sinks);
  memory.reads("q_offsets", options.q_offsets);
  memory.reads("kv_offsets", options.kv_offsets);
  memory.reads("page_table", options.page_table);
  memory.reads("q_lens", options.q_lens);
  memory.reads("kv_lens", options.kv_lens);
  memory.reads("q_starts", options.q_starts);
  memory.reads("kv_starts", options.kv_starts);
  memory.reads("kv_positions", options.kv_positions);
  if (const auto* out_scale = std::get_if<TensorView>(&options.out_scale)) memory.reads({"out_scale", *out_scale});
  memory.writes({"out", out});
  if (options.lse) memory.writes({"lse", *options.lse});
  if (options.amax) memory.writes({"amax", *options.amax});
  memory.runs_with(execution, widening.workspace_bytes() + workspace_bytes(problem, options.tuning));

  if (widening.workspace_bytes() > 0) widening.target(ops::attention::checked_architecture(problem, execution));
  const Execution remaining = widening.run(problem, execution);
  if (problem.device.is_cuda()) {
    ops::attention::run_gpu(problem, options.tuning, remaining);
  } else {
    ops::attention::run_cpu(problem);
  }
}

std::size_t attention_workspace_bytes(const Operand& q, const Operand& k, const Operand& v,
                                      const MutableTensorView& out, const AttentionOptions& options) {
  const ops::attention::Problem problem = ops::attention::describe(q, k, v, out, options);
  return ops::attention::Widening(q, k, v).workspace_bytes() + workspace_bytes(problem, options.tuning);
}

std::vector<Kernel> attention_kernels(const Operand& q, const Operand& k, const Operand& v,
                                      const MutableTensorView& out, const AttentionOptions& options,
                                      std::string_view arch) {
  const runtime::Architecture& target = runtime::architecture_named(arch);
  std::vector<Kernel> kernels = ops::attention::gpu_kernels(ops::attention::describe(q, k, v, out, options), target);
  ops::attention::Widening widening(q, k, v);
  widening.target(target);
  widening.list_kernels(kernels);
  return kernels;
}

}  // namespace samebits
