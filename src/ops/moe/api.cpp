// The public function: check everything, then sort, multiply twice, and sum.
#include "ops/moe/problem.h"

namespace samebits {
namespace ops::moe {
namespace {

class Layer final : public Operation {
 public:
  Layer(const Operand& x, const auto&... rest)
      : Operation(x.data.device), call_{x, rest...}, scratch_bytes_(check_call(call_)) {}

  void list_memory(check::Footprint& memory) const override {
    const auto& [x, experts, routing, out, options] = call_;
    memory.reads("x", "x.scale", x);
    memory.reads("w_gate_up", "w_gate_up.scale", experts.gate_up);
    memory.reads("w_down", "w_down.scale", experts.down);
    memory.reads({"expert_ids", routing.ids});
    memory.reads({"expert_weights", routing.weights});
    memory.reads("gate_up_bias", options.gate_up_bias);
    memory.reads("down_bias", options.down_bias);
    if (const auto* scale = std::get_if<TensorView>(&options.hidden_scale)) memory.reads({"hidden_scale", *scale});
    memory.writes({"out", out});
    if (options.preactivation) memory.writes({"preactivation", *options.preactivation});
  }

  void plan(Plan& plan) const override {
    if (call_.out.elements() == 0 && !plan.lists()) return;
    const Problem problem = lay_out(call_, plan.take(scratch_bytes_));
    if (problem.sort.pairs.count() > 0 || plan.lists()) {
      plan_sort(problem.sort_config, problem.sort, plan);
      plan.with_temporary_workspace([&] { gemm::plan(problem.gate_up, plan, {.queue = problem.sort.queues}); });
      const bool followed = problem.gate_up.out.elements() > 0;  // or the sort's is still the last launch
      gemm::plan(problem.down, plan, {.queue = problem.sort.queues + 1, .settled = followed});
    }
    plan_sum(problem.sum_config, problem.sum, plan);
  }

 private:
  Arguments call_;
  i64 scratch_bytes_;
};

}  // namespace
}  // namespace ops::moe

Call moe_call(const Operand& x, const Experts& experts, const Routing& routing, const MutableTensorView& out,
              const MoeOptions& options) {
  return ops::make_call<ops::moe::Layer>("moe", x, experts, routing, out, options);
}

}  // namespace samebits
