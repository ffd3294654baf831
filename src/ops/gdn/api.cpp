// The public functions: check everything, then hand the problem to a back end.
#include "ops/gdn/problem.h"
#include "ops/recurrent/backward.h"
#include "ops/recurrent/check.h"

namespace samebits {
namespace ops::gdn {
namespace {

constexpr Backends<Problem> decode = {"gdn_decode", run_cpu, {&gpu::decode, &gpu::decode, &gpu::decode}};
constexpr Backends<Problem> prefill = {"gdn_prefill", run_cpu, {&sm80::prefill, &sm90::prefill, &sm80::prefill}};
constexpr Backends<Backward> backward = {
    "gdn_backward", run_cpu, {&sm80::backward::backend, &sm90::backward::backend, &sm80::backward::backend}};

void list_inputs(check::Footprint& memory, const Arguments& a) {
  memory.reads({"q", a.q});
  memory.reads({"k", a.k});
  memory.reads({"v", a.v});
  memory.reads({"g", a.g});
  memory.reads({"beta", a.beta});
  memory.reads("a_log", a.options.a_log);
  memory.reads("dt_bias", a.options.dt_bias);
  recurrent::list_memory(memory, a.state, a.options.sequences);
}

class DeltaRule final : public Operation {
 public:
  DeltaRule(Form form, const TensorView& q, const auto&... rest)
      : Operation(q.device), a_{q, rest...}, problem_(describe(a_, form)) {}

  void list_memory(check::Footprint& memory) const override {
    list_inputs(memory, a_);
    memory.writes({"out", a_.out});
  }

  void plan(Plan& plan) const override { (problem_.form == Form::decode ? decode : prefill).plan(problem_, plan); }

 private:
  Arguments a_;
  Problem problem_;
};

class DeltaRuleBackward final : public Operation {
 public:
  DeltaRuleBackward(const Arguments& a, const GdnGradients& gradients)
      : Operation(a.q.device), a_(a), gradients_(gradients), problem_(describe(a, gradients)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"grad", a_.out});
    list_inputs(memory, a_);
    memory.writes({"gradients.q", gradients_.q});
    memory.writes({"gradients.k", gradients_.k});
    memory.writes({"gradients.v", gradients_.v});
    memory.writes({"gradients.g", gradients_.g});
    memory.writes({"gradients.beta", gradients_.beta});
    if (gradients_.a_log) memory.writes({"gradients.a_log", *gradients_.a_log});
    if (gradients_.dt_bias) memory.writes({"gradients.dt_bias", *gradients_.dt_bias});
  }

  void plan(Plan& plan) const override {
    Backward problem = problem_;
    problem.d_gates = plan.take<Gates>(i64{problem.operands.sequences.rows()} * problem.operands.heads());
    problem.totals.partials = plan.take<float>(problem.totals.tiles * problem.totals.columns());
    backward.plan(problem, plan);
    if (problem.totals.vectors > 0) recurrent::add_partials(problem.totals, plan);
  }

 private:
  Arguments a_;
  GdnGradients gradients_;
  Backward problem_;
};

}  // namespace

void list_representatives(Plan& plan) {
  decode.list_representatives(plan);
  prefill.list_representatives(plan);
  backward.list_representatives(plan);
}

}  // namespace ops::gdn

Call gdn_decode_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                     const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                     const GdnOptions& options) {
  return ops::make_call<ops::gdn::DeltaRule>("gdn_decode", ops::gdn::Form::decode, q, k, v, g, beta, state, out,
                                             options);
}

Call gdn_prefill_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                      const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                      const GdnOptions& options) {
  return ops::make_call<ops::gdn::DeltaRule>("gdn_prefill", ops::gdn::Form::prefill, q, k, v, g, beta, state, out,
                                             options);
}

Call gdn_backward_call(const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
                       const TensorView& g, const TensorView& beta, const TensorView& state,
                       const GdnGradients& gradients, const GdnOptions& options) {
  using ops::recurrent::as_mutable;
  ops::gdn::Arguments arguments = {q, k, v, g, beta, as_mutable(state), as_mutable(grad), options};
  arguments.options.sequences = ops::recurrent::read_only(options.sequences);
  return ops::make_call<ops::gdn::DeltaRuleBackward>("gdn_backward", arguments, gradients);
}

}  // namespace samebits
