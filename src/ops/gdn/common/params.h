// The host's work that the GPU back ends of `gdn_prefill` and `gdn_backward` share: the workspace and the items.
#pragma once

#include "ops/gdn/common/backward/config.h"
#include "ops/operation.h"
#include "ops/recurrent/check.h"
#include "ops/repack/repack.h"

namespace samebits::ops::gdn {

/// The items of either solver: tiles, key heads, and groups of their value heads.
inline Items solver_items(const Operands& o) {
  return Items::of(o.sequences.tiles(chunk_tokens), o.heads() / o.ratio, ceil_div(o.ratio, Team::heads));
}

// These return the parameters of the solver. `source(view)` makes a `Source` of a view whose rows are aligned.

template <class Source>
PrefillParamsOf<Source> prefill_params(const Operands& o, Plan& plan, const auto& source) {
  u8* records = plan.take<u8>(o.sequences.tiles(chunk_tokens) * o.heads() * Record::bytes);
  const auto of = [&](const View4& view) -> Source { return source(repack::addressable(view, plan)); };
  return {.q = of(o.q),
          .k = of(o.k),
          .v = of(o.v),
          .operands = o,
          .records = records,
          .items = solver_items(o),
          .aligned = recurrent::aligned(o.out, 3, 16)};
}

template <class Source>
backward::ParamsOf<Source> backward_params(const Backward& problem, Plan& plan, const auto& source) {
  const Operands& o = problem.operands;
  const auto of = [&](const View4& view) -> Source { return source(repack::addressable(view, plan)); };
  backward::ParamsOf<Source> params = {problem, of(o.q), of(o.k), of(o.v), of(o.out), o.scale};
  params.operands.scale = 1;
  const i64 records = o.sequences.tiles(chunk_tokens) * o.heads();
  params.records = plan.take<u8>(records * backward::Record::bytes, 128);
  params.slabs = plan.take<u8>(records * params.slices() * 2 * backward::slab_bytes(o.key_dim()), 128);
  params.items = solver_items(o);
  return params;
}

/// The second pass of `gdn_backward`.
inline void launch_gates(const Backward& problem, Plan& plan) {
  const i64 blocks = ceil_div<i64>(problem.totals.tiles * problem.operands.heads(), GatesConfig::threads);
  plan.launch(GatesConfig{}, {.blocks = plan.blocks(blocks), .threads = GatesConfig::threads}, problem);
}

}  // namespace samebits::ops::gdn
