// The public function: check everything, then hand the problem to a back end.
#include <variant>

#include "ops/attention/check_sequences.h"
#include "ops/attention/problem.h"
#include "ops/attention_backward/common/config.h"
#include "ops/attention_backward/problem.h"

namespace samebits {
namespace ops::attention_backward {
namespace {

using enum Error::Kind;

// No kernel of this pass uses tcgen05, so that family takes the portable ones.
constexpr Backends<Problem> backends = {
    "attention_backward", run_cpu, {&sm80::backend, &sm90::backend, &sm80::backend}};

void check_like(const check::Named& view, const TensorView& model) {
  check::tensor(view, {model.dtype}, model.device);
  check::shape(view, model.shape);
}

void refuse_inference_options(const AttentionSaved& saved, const AttentionOptions& options) {
  for (const check::Named& operand : {check::Named{"q", saved.q}, {"k", saved.k}, {"v", saved.v}}) {
    if (is_fp8(operand.dtype)) {
      fail(unsupported, operand.name, " has type ", operand.dtype,
           "; attention has no gradient for FP8 operands, so q, k and v must be bf16 or f16");
    }
  }
  if (options.page_table) fail(unsupported, "page_table is given; attention has no gradient for a paged cache");
  const auto* out_scale = std::get_if<float>(&options.out_scale);
  if (out_scale == nullptr || *out_scale != 1) {
    fail(unsupported, "out_scale is given; attention has no gradient for a scaled output");
  }
}

/// The forward pass's rules hold for its operands and options.
attention::Problem describe_forward(const AttentionSaved& saved, AttentionOptions options) {
  refuse_inference_options(saved, options);
  const OutputSpec spec = attention_output(saved.q, saved.k, saved.v);
  options.lse = options.amax = std::nullopt;
  const MutableTensorView out(nullptr, spec.dtype, spec.shape, saved.q.device);
  const attention::Problem forward = attention::describe(saved.q, saved.k, saved.v, out, options);
  check_like({"result", saved.out}, out);
  check_like({"lse", saved.lse}, TensorView(nullptr, DType::f32, attention_lse(saved.q).shape, out.device));
  return forward;
}

Problem describe(const AttentionResultGradients& grad, const AttentionSaved& saved,
                 const AttentionInputGradients& gradients, const AttentionOptions& options) {
  using attention::view4;
  const attention::Problem forward = describe_forward(saved, options);
  check_like({"grad", grad.out}, saved.out);
  if (grad.lse) check_like({"grad_lse", *grad.lse}, saved.lse);
  if (gradients.sinks.has_value() != options.sinks.has_value()) {
    fail(value, "only one of sinks and grad_sinks is given; the call takes both or neither");
  }
  const auto gradient = [](const char* name, const MutableTensorView& view, const TensorView& input) {
    check_like({name, view}, input);
    check::dense_rows({name, view});
    return view4(view, view.rank() == 3);
  };
  const bool packed = options.q_offsets.has_value();
  Sequences sequences = forward.sequences;
  sequences.kv_positions = {};
  return {
      .q = forward.q,
      .k = forward.k,
      .v = forward.v,
      .out = view4(saved.out, packed),
      .lse = view4(saved.lse, packed),
      .grad_out = view4(grad.out, packed),
      .grad_lse = grad.lse ? view4(*grad.lse, packed) : View4{},
      .grad_q = gradient("grad_q", gradients.q, saved.q),
      .grad_k = gradient("grad_k", gradients.k, saved.k),
      .grad_v = gradient("grad_v", gradients.v, saved.v),
      .has_sinks = options.sinks.has_value(),
      .sinks = forward.sinks,
      .grad_sinks = check::vector("grad_sinks", gradients.sinks, forward.heads(), check::floats, saved.q.device),
      .sequences = sequences,
      .scale = forward.scale,
      .softcap = forward.softcap,
  };
}

class AttentionBackward final : public Operation {
 public:
  AttentionBackward(const AttentionResultGradients& grad, const AttentionSaved& saved,
                    const AttentionInputGradients& gradients, const AttentionOptions& options)
      : Operation(saved.q.device),
        grad_(grad),
        saved_(saved),
        gradients_(gradients),
        options_(options),
        problem_(describe(grad, saved, gradients, options)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", grad_.out});
    memory.reads("grad_lse", grad_.lse);
    memory.reads({"q", saved_.q});
    memory.reads({"k", saved_.k});
    memory.reads({"v", saved_.v});
    memory.reads({"result", saved_.out});
    memory.reads({"lse", saved_.lse});
    memory.reads("sinks", options_.sinks);
    memory.reads("q_offsets", options_.q_offsets);
    memory.reads("kv_offsets", options_.kv_offsets);
    memory.reads("q_lens", options_.q_lens);
    memory.reads("kv_lens", options_.kv_lens);
    memory.reads("q_starts", options_.q_starts);
    memory.reads("kv_starts", options_.kv_starts);
    memory.writes({"grad_q", gradients_.q});
    memory.writes({"grad_k", gradients_.k});
    memory.writes({"grad_v", gradients_.v});
    if (gradients_.sinks) memory.writes({"grad_sinks", *gradients_.sinks});
  }

  void plan(Plan& plan) const override { backends.plan(problem_, plan); }

 private:
  AttentionResultGradients grad_;
  AttentionSaved saved_;
  AttentionInputGradients gradients_;
  AttentionOptions options_;
  Problem problem_;
};

}  // namespace

void list_representatives(Plan& plan) {
  backends.list_representatives(plan);
  plan.list(StatisticsConfig{DType::bf16});
  plan.list(SinksConfig{DType::f32});
}

}  // namespace ops::attention_backward

Call attention_backward_call(const AttentionResultGradients& grad, const AttentionSaved& saved,
                             const AttentionInputGradients& gradients, const AttentionOptions& options) {
  return ops::make_call<ops::attention_backward::AttentionBackward>("attention_backward", grad, saved, gradients,
                                                                    options);
}

}  // namespace samebits
