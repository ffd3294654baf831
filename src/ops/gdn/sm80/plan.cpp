// The portable back end of `gdn_prefill`.
#include "ops/gdn/common/params.h"
#include "ops/gdn/problem.h"
#include "ops/gdn/sm80/config.h"

namespace samebits::ops::gdn::sm80 {
namespace {

void plan_prefill(const Problem& problem, Plan& plan) {
  const Operands& o = problem.operands;
  const SolveConfig solve = {o.q.dtype, static_cast<u8>(o.key_dim() / 16)};
  const SweepConfig sweep = {o.q.dtype, o.sequences.state.dtype, static_cast<u16>(o.key_dim())};
  plan.list(solve);
  plan.list(sweep);
  if (problem.empty()) return;

  PrefillParams params = prefill_params<View4>(o, plan, [](const View4& view) { return view; });
  const auto launch = [&](const auto& config, int shared_bytes) {
    plan.launch(config,
                {.blocks = plan.blocks(params.items.count), .threads = block_threads, .shared_bytes = shared_bytes},
                params);
  };
  launch(solve, solve.team().shared().bytes);
  params.items = Items::of(o.sequences.spans(), o.heads(), o.value_dim() / slice_rows);
  launch(sweep, sweep.shared().bytes());
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(SolveConfig{bf16, 8});
  plan.list(SweepConfig{bf16, f32, 128});
  plan.list(SweepConfig{f16, bf16, 256});
}

}  // namespace

constexpr Backend<Problem> prefill = {Backend<Problem>::supports_all, plan_prefill, list_representatives};

}  // namespace samebits::ops::gdn::sm80
