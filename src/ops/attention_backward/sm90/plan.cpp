// The Hopper back end of attention's backward pass.
#include "ops/attention_backward/common/plan.h"
#include "ops/attention_backward/sm90/config.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::attention_backward::sm90 {
namespace {

/// A tile is a whole span.
Config config_for(const SweepKind& kind) {
  return {kind.dtype, kind.sweep, kind.softcap, kind.span_rows, kind.x_dim, kind.y_dim};
}

void launch_sweep(const SweepLaunch& sweep, Plan& plan) {
  const Config config = config_for(sweep.kind);
  const SweepParams<View4>& p = sweep.params;
  const auto map = [&](const View4& view, core::TileShape tile) {
    return has_no_rows(p.resident_x) || has_no_rows(p.x) ? TensorMap() : token_map(plan, view, tile, 1);
  };
  const Params params = {.resident_x = map(p.resident_x, config.resident_x()),
                         .resident_y = map(p.resident_y, config.resident_y()),
                         .x = map(p.x, config.x_tile()),
                         .y = map(p.y, config.y_tile()),
                         .grad_x = p.grad_x,
                         .grad_y = p.grad_y,
                         .sequences = p.sequences,
                         .statistics = p.statistics,
                         .tickets = p.tickets,
                         .items = p.items,
                         .slots = p.slots,
                         .order = p.order,
                         .heads = p.heads,
                         .group = p.group,
                         .scale = p.scale,
                         .before_cap = p.before_cap,
                         .scale_log2 = p.scale_log2,
                         .overlaps = p.overlaps};
  plan.launch(config, {.blocks = sweep.blocks, .threads = config.threads, .shared_bytes = config.shared().bytes},
              params);
}

void plan_call(const Problem& problem, Plan& plan) { plan_backward(problem, plan, launch_sweep); }

void list_representatives(Plan& plan) {
  plan.list(config_for(kind_of(true, DType::bf16, false, 128, 128)));
  plan.list(config_for(kind_of(false, DType::bf16, false, 128, 128)));
  plan.list(config_for(kind_of(true, DType::f16, true, 256, 256)));
}

}  // namespace

constexpr Backend<Problem> backend = {Backend<Problem>::supports_all, plan_call, list_representatives};

}  // namespace samebits::ops::attention_backward::sm90
