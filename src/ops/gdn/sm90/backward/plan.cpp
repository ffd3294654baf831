// The back end of `gdn_backward` for Hopper.
#include "ops/gdn/problem.h"
#include "ops/gdn/sm90/backward/config.h"
#include "ops/repack/repack.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::gdn::sm90::backward {
namespace {

void plan_backward(const Backward& problem, Plan& plan) {
  const Operands& o = problem.operands;
  const recurrent::Sequences& sequences = o.sequences;
  const SolveConfig solve = {o.q.dtype, static_cast<u8>(o.key_dim() / 16)};
  const SweepConfig sweep = {o.q.dtype, sequences.state.dtype, static_cast<u16>(o.key_dim())};
  const ChunksConfig chunks = {solve.input, solve.key_steps};
  plan.list(solve);
  plan.list(sweep);
  plan.list(chunks);
  plan.list(GatesConfig{});
  if (sequences.rows() == 0) return;

  const i64 tiles = sequences.tiles(chunk_tokens);
  const int key_heads = o.heads() / o.ratio;
  const auto map = [&](const View4& view, core::TileShape tile) {
    return token_map(plan, repack::addressable(view, plan), tile, 1);
  };
  Params params = {problem,
                   map(o.q, sweep.key_tile()),
                   map(o.k, sweep.key_tile()),
                   map(o.v, sweep.value_tile()),
                   map(o.out, sweep.value_tile()),
                   o.scale};
  params.operands.scale = 1;
  params.records = plan.take<u8>(tiles * o.heads() * Record::bytes, 128);
  params.slabs = plan.take<u8>(tiles * o.heads() * params.slices() * 2 * slab_bytes(o.key_dim()), 128);

  constexpr int team_heads = sm90::SolveConfig::heads;
  params.items = Items::of(tiles, key_heads, ceil_div(o.ratio, team_heads));
  plan.launch(solve,
              {.blocks = plan.blocks(params.items.count),
               .threads = lesser(o.ratio, team_heads) * core::warp_threads,
               .shared_bytes = solve.team().shared().bytes},
              params);

  params.items = Items::of(sequences.spans(), o.heads(), 2 * params.slices());
  plan.launch(sweep,
              {.blocks = plan.blocks(params.items.count),
               .threads = SweepConfig::threads,
               .shared_bytes = sweep.shared().bytes},
              params);

  params.items = Items::of(tiles, key_heads, 1);
  plan.launch(chunks,
              {.blocks = plan.blocks(lesser<i64>(params.items.count, plan.traits().sms)),
               .threads = ChunksConfig::threads,
               .shared_bytes = chunks.shared().bytes},
              params);

  const i64 gate_blocks = ceil_div<i64>(problem.totals.tiles * o.heads(), GatesConfig::threads);
  plan.launch(GatesConfig{}, {.blocks = plan.blocks(gate_blocks), .threads = GatesConfig::threads}, problem);
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(SolveConfig{bf16, 8});
  plan.list(SweepConfig{bf16, f32, 128});
  plan.list(ChunksConfig{bf16, 8});
  plan.list(GatesConfig{});
}

}  // namespace

constexpr Backend<Backward> backend = {Backend<Backward>::supports_all, plan_backward, list_representatives};

}  // namespace samebits::ops::gdn::sm90::backward
