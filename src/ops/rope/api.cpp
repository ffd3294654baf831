// The public function: check everything, then hand the problem to a back end.
#include "ops/rope/problem.h"

namespace samebits {
namespace ops::rope {
namespace {

class Rope final : public Operation {
 public:
  explicit Rope(const TensorView& q, const auto&... rest)
      : Operation(q.device), call_{q, rest...}, problem_(describe(call_)) {}

  void list_memory(check::Footprint& memory) const override {
    const RopeOptions& options = call_.options;
    memory.reads({"q", call_.q});
    memory.reads({"k", call_.k});
    memory.reads({"positions", call_.positions});
    memory.reads("q_weight", options.q_weight);
    memory.reads("k_weight", options.k_weight);
    if (const auto& cache = options.cache) {
      memory.reads({"v", cache->v});
      memory.reads({"slots", cache->slots});
      memory.reads("k_cache.scale", cache->key_scale);
      memory.reads("v_cache.scale", cache->value_scale);
      memory.writes({"k_cache", cache->keys});
      memory.writes({"v_cache", cache->values});
    }
    memory.writes({"q_out", call_.q_out});
    if (options.k_out) memory.writes({"k_out", *options.k_out});
  }

  void plan(Plan& plan) const override { plan.on_cpu() ? run_cpu(problem_) : gpu::plan(problem_, plan); }

 private:
  Arguments call_;
  Problem problem_;
};

RopeOptions options_of(const MutableTensorView& k_out, const std::optional<RopeNorms>& norms) {
  if (!norms) return {.k_out = k_out};
  return {norms->q_weight, norms->k_weight, norms->eps, norms->weight_offset, k_out};
}

class RopeBackward final : public Operation {
 public:
  RopeBackward(const Arguments& reverse, const std::optional<RopeNorms>& norms)
      : Operation(reverse.q.device), reverse_(reverse), norms_(norms), problem_(describe_backward(reverse_, norms_)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad_q", reverse_.q});
    memory.reads({"grad_k", reverse_.k});
    memory.reads({"positions", reverse_.positions});
    if (norms_) {
      memory.reads({"q", norms_->q});
      memory.reads({"k", norms_->k});
      memory.reads({"q_weight", norms_->q_weight});
      memory.reads({"k_weight", norms_->k_weight});
      if (norms_->grad_q_weight) memory.writes({"grad_q_weight", *norms_->grad_q_weight});
      if (norms_->grad_k_weight) memory.writes({"grad_k_weight", *norms_->grad_k_weight});
    }
    memory.writes({"q_out", reverse_.q_out});
    if (reverse_.options.k_out) memory.writes({"k_out", *reverse_.options.k_out});
  }

  void plan(Plan& plan) const override {
    const auto solve = [&](const auto& problem) { plan.on_cpu() ? run_cpu(problem) : gpu::plan(problem, plan); };
    norms_ ? solve(problem_) : solve(problem_.reverse);
  }

 private:
  Arguments reverse_;
  std::optional<RopeNorms> norms_;
  BackwardProblem problem_;
};

}  // namespace
}  // namespace ops::rope

Call rope_call(const TensorView& q, const TensorView& k, const TensorView& positions, const Rotary& rotary,
               const MutableTensorView& q_out, const RopeOptions& options) {
  return ops::make_call<ops::rope::Rope>("rope", q, k, positions, rotary, q_out, options);
}

Call rope_backward_call(const TensorView& grad_q, const TensorView& grad_k, const TensorView& positions,
                        const Rotary& rotary, const MutableTensorView& q_out, const MutableTensorView& k_out,
                        const std::optional<RopeNorms>& norms) {
  using namespace ops::rope;
  return ops::make_call<RopeBackward>(
      "rope_backward", Arguments{grad_q, grad_k, positions, rotary, q_out, options_of(k_out, norms)}, norms);
}

}  // namespace samebits
