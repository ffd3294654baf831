#include "ops/attention_backward/common/plan.h"

#include "ops/repack/repack.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::attention_backward {
namespace {

using Params = SweepParams<View4>;

/// The x and y of the queries or of the keys, in rows that are aligned to 16 bytes, and where their gradients go.
struct Side {
  View4 x, y, grad_x, grad_y;
};

u16 padded(i64 dim) { return static_cast<u16>(greater<i64>(round_up<i64>(dim, 32), 64)); }

/// How many resident heads run together: as many as leave what they stream room in L2, whose halves each keep a copy.
int band_heads(const Problem& problem, const Side& streamed, bool keys_resident, i64 l2_bytes) {
  const i64 length = streamed.x.shape[0] * streamed.x.shape[1] / greater(problem.sequences.count, 1);
  const i64 head_bytes = length * (streamed.x.shape[3] + streamed.y.shape[3]) * size_of(streamed.x.dtype);
  const i64 heads = l2_bytes / 3 / greater<i64>(head_bytes, 1);
  const i64 band = keys_resident ? heads / problem.group() : greater<i64>(heads, 1) * problem.group();
  return static_cast<int>(clamped<i64>(band, 1, 1 << 20));
}

SweepLaunch describe_sweep(const Problem& problem, bool keys_resident, const Side& resident, const Side& streamed,
                           Params params, const Plan& plan) {
  const SweepKind kind =
      kind_of(keys_resident, problem.q.dtype, problem.softcap > 0, problem.q.shape[3], problem.v.shape[3]);
  const int rows = item_rows(kind.sweep);
  params.sequences = keys_resident ? transposed(problem.sequences) : problem.sequences;
  const Sequences& sequences = params.sequences;
  const i64 heads = resident.x.shape[0] * resident.x.shape[2];
  const i64 slots = sequences.q_offsets ? i64{sequences.q_rows} / rows + sequences.count_with_padding()
                                        : ceil_div(sequences.q_rows, rows);
  if (heads * slots > 1 << 30) {
    fail(Error::Kind::value, "the call has ", heads * slots, " blocks of rows, counting each head's; the most is 2^30");
  }
  params.slots = static_cast<int>(slots);
  params.items = static_cast<int>(heads * slots);
  params.heads = core::Divisor(static_cast<int>(resident.x.shape[2]));
  if (params.items > 0) {
    params.order = {static_cast<int>(heads), params.slots,
                    band_heads(problem, streamed, keys_resident, plan.traits().l2_bytes)};
  }
  params.resident_x = resident.x;
  params.resident_y = resident.y;
  params.x = streamed.x;
  params.y = streamed.y;
  params.grad_x = {resident.grad_x, tma_can_store(resident.grad_x)};
  params.grad_y = {resident.grad_y, tma_can_store(resident.grad_y)};
  return {kind, params, clamped(params.items, 1, plan.traits().sms)};
}

View4 addressable(const View4& view, Plan& plan) { return has_no_rows(view) ? view : repack::addressable(view, plan); }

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

}  // namespace

/// A span is as tall as the registers allow a tile to be on Hopper.
SweepKind kind_of(bool keys_resident, DType dtype, bool softcap, i64 x_dim, i64 y_dim) {
  const u16 x = padded(x_dim);
  const u16 y = padded(y_dim);
  const Sweep sweep = !keys_resident ? Sweep::dq : x + y <= 256 ? Sweep::dk_dv : Sweep::dk_dv_split;
  const int span_rows = keys_resident ? (x + y <= 128 && !softcap ? 96 : 64) : (greater(x, y) <= 128 ? 128 : 64);
  return {dtype, sweep, softcap, static_cast<u8>(span_rows), x, y};
}

void plan_backward(const Problem& problem, Plan& plan, void (*launch)(const SweepLaunch& sweep, Plan& plan)) {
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

  launch(describe_sweep(problem, true, keys, queries, params, plan), plan);
  // dQ's items are the shorter ones, so they come last and fill the other sweep's tail, unless SMs must stay free.
  params.overlaps = plan.traits().sms == plan.all_sms();
  ++params.tickets;
  launch(describe_sweep(problem, false, queries, keys, params, plan), plan);
}

}  // namespace samebits::ops::attention_backward
