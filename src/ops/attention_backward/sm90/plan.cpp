// The Hopper back end of attention's backward pass.
#include "ops/attention_backward/problem.h"
#include "ops/attention_backward/sm90/config.h"
#include "ops/repack/repack.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::attention_backward::sm90 {
namespace {

u16 padded(i64 dim) { return static_cast<u16>(greater<i64>(round_up<i64>(dim, 32), 64)); }

/// Only the types and the head dimensions decide, so a sequence meets the same kernels in any batch. Tiles are as tall
/// as the registers allow.
Config config_for(bool keys_resident, DType dtype, bool softcap, u16 x_dim, u16 y_dim) {
  const int both = x_dim + y_dim;
  const Sweep sweep = !keys_resident ? Sweep::dq : both <= 256 ? Sweep::dk_dv : Sweep::dk_dv_split;
  const int tile_rows = keys_resident ? (both <= 128 && !softcap ? 96 : 64) : (greater(x_dim, y_dim) <= 128 ? 128 : 64);
  return {dtype, sweep, softcap, static_cast<u8>(tile_rows), x_dim, y_dim};
}

/// The x and y of the queries or of the keys, as TMA can read them, and where their gradients go.
struct Side {
  View4 x, y, grad_x, grad_y;

  [[nodiscard]] bool empty() const { return x.shape[0] == 0 || x.shape[1] == 0; }
};

/// How many resident heads run together: as many as leave what they stream room in L2, whose halves each keep a copy.
int band_heads(const Problem& problem, const Side& streamed, bool keys_resident, i64 l2_bytes) {
  const i64 length = streamed.x.shape[0] * streamed.x.shape[1] / greater(problem.sequences.count, 1);
  const i64 head_bytes = length * (streamed.x.shape[3] + streamed.y.shape[3]) * size_of(streamed.x.dtype);
  const i64 heads = l2_bytes / 3 / greater<i64>(head_bytes, 1);
  const i64 band = keys_resident ? heads / problem.group() : greater<i64>(heads, 1) * problem.group();
  return static_cast<int>(clamped<i64>(band, 1, 1 << 20));
}

void plan_sweep(const Problem& problem, const Config& config, const Side& resident, const Side& streamed, Params params,
                Plan& plan) {
  params.sequences = config.keys_resident() ? transposed(problem.sequences) : problem.sequences;
  const Sequences& sequences = params.sequences;
  const i64 heads = resident.x.shape[0] * resident.x.shape[2];
  const i64 slots = sequences.q_offsets ? i64{sequences.q_rows} / config.rows() + sequences.count_with_padding()
                                        : ceil_div(sequences.q_rows, config.rows());
  if (heads * slots > 1 << 30) {
    fail(Error::Kind::value, "the call has ", heads * slots, " blocks of rows, counting each head's; the most is 2^30");
  }
  params.slots = static_cast<int>(slots);
  params.items = static_cast<int>(heads * slots);
  params.heads = core::Divisor(static_cast<int>(resident.x.shape[2]));
  if (params.items > 0) {
    params.order = {static_cast<int>(heads), params.slots,
                    band_heads(problem, streamed, config.keys_resident(), plan.traits().l2_bytes)};
  }
  if (!resident.empty() && !streamed.empty()) {
    params.resident_x = token_map(plan, resident.x, config.resident_x(), 1);
    params.resident_y = token_map(plan, resident.y, config.resident_y(), 1);
    params.x = token_map(plan, streamed.x, config.x_tile(), 1);
    params.y = token_map(plan, streamed.y, config.y_tile(), 1);
  }
  params.grad_x = {resident.grad_x, tma_can_store(resident.grad_x)};
  params.grad_y = {resident.grad_y, tma_can_store(resident.grad_y)};
  const int blocks = clamped(params.items, 1, plan.traits().sms);
  plan.launch(config, {.blocks = blocks, .threads = config.threads, .shared_bytes = config.shared().bytes}, params);
}

View4 addressable(const View4& view, Plan& plan) {
  return view.shape[0] == 0 || view.shape[1] == 0 ? view : repack::addressable(view, plan);
}

void plan_statistics(const Problem& problem, const View4& grad_out, const Params& params, Plan& plan) {
  const StatisticsConfig config = {problem.q.dtype};
  const StatisticsParams own = {.out = addressable(problem.out, plan),
                                .grad_out = grad_out,
                                .lse = problem.lse,
                                .grad_lse = problem.grad_lse,
                                .statistics = params.statistics,
                                .tickets = params.tickets,
                                .heads = core::Divisor(problem.heads()),
                                .length = core::Divisor(greater(params.statistics.length, 1))};
  const i64 blocks = ceil_div<i64>(i64{problem.tokens()} * problem.heads() * config.team, config.threads);
  plan.launch(config, {.blocks = plan.blocks(greater<i64>(blocks, 1)), .threads = config.threads}, own);
  if (problem.has_sinks) {
    plan.launch(SinksConfig{problem.grad_sinks.dtype}, {.blocks = problem.heads(), .threads = SinksConfig::threads},
                SinksParams{params.statistics, problem.sinks, problem.grad_sinks});
  }
}

void plan_backward(const Problem& problem, Plan& plan) {
  const Side queries = {addressable(problem.q, plan), addressable(problem.grad_out, plan), problem.grad_q, {}};
  const Side keys = {addressable(problem.k, plan), addressable(problem.v, plan), problem.grad_k, problem.grad_v};
  const i64 rows = i64{problem.tokens()} * problem.heads();
  const bool capped = problem.softcap > 0;

  Params params = {};
  params.statistics = {plan.take<float>(rows), plan.take<float>(rows), problem.tokens(), problem.sequences.q_rows};
  params.tickets = plan.take<u64>(sweeps);
  params.group = core::Divisor(problem.group());
  params.scale = problem.scale;
  params.before_cap = capped ? problem.scale / problem.softcap : 0;
  params.scale_log2 = (capped ? problem.softcap : problem.scale) * log2_e;
  plan_statistics(problem, queries.y, params, plan);

  const auto config = [&](bool keys_resident) {
    return config_for(keys_resident, problem.q.dtype, capped, padded(problem.q.shape[3]), padded(problem.v.shape[3]));
  };
  plan_sweep(problem, config(true), keys, queries, params, plan);
  // dQ's items are the shorter ones, so they come last and fill the other sweep's tail, unless SMs must stay free.
  params.overlaps = plan.traits().sms == plan.all_sms();
  ++params.tickets;
  plan_sweep(problem, config(false), queries, keys, params, plan);
}

void list_representatives(Plan& plan) {
  plan.list(config_for(true, DType::bf16, false, 128, 128));
  plan.list(config_for(false, DType::bf16, false, 128, 128));
  plan.list(config_for(true, DType::f16, true, 256, 256));
  plan.list(StatisticsConfig{DType::bf16});
  plan.list(SinksConfig{DType::f32});
}

}  // namespace

constexpr Backend<Problem> backend = {Backend<Problem>::supports_all, plan_backward, list_representatives};

}  // namespace samebits::ops::attention_backward::sm90
