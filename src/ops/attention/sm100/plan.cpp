// Attention's back end for Blackwell.
#include "ops/attention/common/plan.h"

#include "ops/attention/mxfp8.h"
#include "ops/attention/sm100/config.h"
#include "ops/repack/repack.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::attention::sm100 {
namespace {

Backend<Problem>::Support supports(const Problem& problem, const Architecture& /*arch*/) {
  const i64 qk_dim = problem.q.shape[3];
  const i64 v_dim = problem.v.shape[3];
  if (problem.pages.table) return {"attention over a paged cache (page_table is given)"};
  if (greater(qk_dim, v_dim) > Config::max_dim) {
    return {concat("attention with a head dimension over ", Config::max_dim, " (q has ", qk_dim, " and v has ", v_dim,
                   ')')};
  }
  if (!is_fp8(problem.q.dtype) && is_fp8(problem.k.dtype)) {
    return {concat("attention with a 16-bit q over an FP8 cache (q is ", problem.q.dtype, " and k is ", problem.k.dtype,
                   ')')};
  }
  return {};
}

void plan_attention(const Problem& given, Plan& plan) {
  const Architecture& arch = plan.arch();
  const Route route = route_of(given, arch);
  // The tensor core reads an MXFP8 q and k as they are stored.
  const Problem problem = with_copies(given, plan, given.block_scaled ? 2 : 0);
  const BlockScaled stored = problem.block_scaled.value_or(BlockScaled{problem.q, problem.k, {}});
  const Config config = {.q = stored.q.dtype,
                         .k = stored.k.dtype,
                         .v = problem.v.dtype,
                         .out = problem.out.dtype,
                         .softcap = problem.softcap != 0,
                         .fused_row_max = arch.fused_row_max,
                         .qk_dim = route.qk_dim,
                         .v_dim = static_cast<u8>(route.v_dim),
                         .double_k = arch.double_k && is_fp8(stored.q.dtype),
                         .shared_kib = arch.shared_kib};
  plan.list(config);
  if (!begin_plan(problem, route, plan)) return;

  Params params = {};
  set_params(params, problem, route, config.q_tile(), plan);
  const int tokens = block_rows >> route.heads.exact_log2;
  if (!route.queued) params.grid = grid_of(problem, route.heads, tokens, 1, plan.traits().l2_bytes);
  params.block_scales = stored.scales;
  if (problem.sequences.kv_rows > 0) map_queries(params, stored.q, route, config.q_tile(), plan);
  if (problem.sequences.kv_rows > 0 && has_keys(problem)) {
    params.k_view = repack::addressable(stored.k, plan);
    params.k = token_map(plan, params.k_view, config.k_stage(), 1);
    params.v = token_map(plan, repack::addressable(problem.v, plan), config.v_stage(), 1);
  }

  const auto blocks =
      static_cast<int>(lesser<i64>(route.queued ? route.most_blocks : params.grid.items, plan.traits().sms));
  plan_queue(params, problem, route, blocks, plan);
  plan.launch(config, {.blocks = blocks, .threads = config.threads, .shared_bytes = config.shared().bytes}, params);
  plan_combine(params, problem, route, plan);
}

void list_representatives(Plan& plan) {
  using enum DType;
  const bool fused = plan.arch().fused_row_max;
  const bool double_k = plan.arch().double_k;
  const u16 shared_kib = plan.arch().shared_kib;
  // q, k, v, out, softcap, fused_row_max, qk_dim, v_dim, double_k
  plan.list(Config{bf16, bf16, bf16, bf16, false, fused, 128, 128, false, shared_kib});
  plan.list(Config{e4m3, e4m3, e5m2, e4m3, false, fused, 128, 128, double_k, shared_kib});
  plan.list(Config{e4m3, e5m2, bf16, bf16, false, fused, 96, 128, double_k, shared_kib});
  plan.list(Config{f16, f16, f16, f32, true, fused, 64, 64, false, shared_kib});
}

}  // namespace

constexpr Backend<Problem> backend = {supports, plan_attention, list_representatives};

}  // namespace samebits::ops::attention::sm100
