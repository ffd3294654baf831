// The public functions: check everything, then hand the problem to a back end.
#include "ops/gdn/problem.h"
#include "ops/recurrent/check.h"

namespace samebits {
namespace ops::gdn {
namespace {

constexpr Backends<Problem> decode = {"gdn_decode", run_cpu, {&gpu::decode, &gpu::decode}};
constexpr Backends<Problem> prefill = {"gdn_prefill", run_cpu, {&sm90::prefill, nullptr}};

class DeltaRule final : public Operation {
 public:
  DeltaRule(Form form, const TensorView& q, const auto&... rest)
      : Operation(q.device), a_{q, rest...}, problem_(describe(a_, form)) {}

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"q", a_.q});
    memory.reads({"k", a_.k});
    memory.reads({"v", a_.v});
    memory.reads({"g", a_.g});
    memory.reads({"beta", a_.beta});
    memory.reads("a_log", a_.options.a_log);
    memory.reads("dt_bias", a_.options.dt_bias);
    recurrent::list_memory(memory, a_.state, a_.options.sequences);
    memory.writes({"out", a_.out});
  }

  void plan(Plan& plan) const override { (problem_.form == Form::decode ? decode : prefill).plan(problem_, plan); }

 private:
  Arguments a_;
  Problem problem_;
};

}  // namespace

void list_representatives(Plan& plan) {
  decode.list_representatives(plan);
  prefill.list_representatives(plan);
}

}  // namespace ops::gdn

Call gdn_decode_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                     const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                     const GdnOptions& options) {
  return ops::make_call<ops::gdn::DeltaRule>(ops::gdn::Form::decode, q, k, v, g, beta, state, out, options);
}

Call gdn_prefill_call(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& g,
                      const TensorView& beta, const MutableTensorView& state, const MutableTensorView& out,
                      const GdnOptions& options) {
  return ops::make_call<ops::gdn::DeltaRule>(ops::gdn::Form::prefill, q, k, v, g, beta, state, out, options);
}

}  // namespace samebits
