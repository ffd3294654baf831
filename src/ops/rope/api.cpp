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

}  // namespace
}  // namespace ops::rope

Call rope_call(const TensorView& q, const TensorView& k, const TensorView& positions, const Rotary& rotary,
               const MutableTensorView& q_out, const RopeOptions& options) {
  return ops::make_call<ops::rope::Rope>(q, k, positions, rotary, q_out, options);
}

}  // namespace samebits
