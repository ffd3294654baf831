// The public function: check everything, then hand the problem to a back end.
#include <variant>

#include "ops/attention/common/plan.h"
#include "ops/attention/mxfp8.h"

namespace samebits {
namespace ops::attention {
namespace {

constexpr Backends<Problem> backends = {"attention", run_cpu, {&sm80::backend, &sm90::backend, &sm100::backend}};

class Attention final : public Operation {
 public:
  Attention(const Operand& q, const Operand& k, const Operand& v, const MutableTensorView& out,
            const AttentionOptions& options)
      : Operation(q.data.device),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        options_(options),
        problem_(describe(q_, k_, v_, out_, options_)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads("q", "q.scale", q_);
    memory.reads("k", "k.scale", k_);
    memory.reads("v", "v.scale", v_);
    memory.reads("sinks", options_.sinks);
    memory.reads("q_offsets", options_.q_offsets);
    memory.reads("kv_offsets", options_.kv_offsets);
    memory.reads("page_table", options_.page_table);
    memory.reads("q_lens", options_.q_lens);
    memory.reads("kv_lens", options_.kv_lens);
    memory.reads("q_starts", options_.q_starts);
    memory.reads("kv_starts", options_.kv_starts);
    memory.reads("kv_positions", options_.kv_positions);
    if (const auto* out_scale = std::get_if<TensorView>(&options_.out_scale)) memory.reads({"out_scale", *out_scale});
    memory.writes({"out", out_});
    if (options_.lse) memory.writes({"lse", *options_.lse});
    if (options_.amax) memory.writes({"amax", *options_.amax});
  }

  void plan(Plan& plan) const override {
    plan.on_cpu() ? run_cpu(with_copies(problem_, plan)) : backends.plan(problem_, plan);
  }

 private:
  Operand q_;
  Operand k_;
  Operand v_;
  MutableTensorView out_;
  AttentionOptions options_;
  Problem problem_;
};

}  // namespace

void list_representatives(Plan& plan) {
  backends.list_representatives(plan);
  plan.list(QueueConfig{});
  plan.list(CombineConfig{DType::bf16, false, 128});
  plan.list(CombineConfig{DType::e4m3, true, 256});
}

}  // namespace ops::attention

Call attention_call(const Operand& q, const Operand& k, const Operand& v, const MutableTensorView& out,
                    const AttentionOptions& options) {
  return ops::make_call<ops::attention::Attention>("attention", q, k, v, out, options);
}

}  // namespace samebits
