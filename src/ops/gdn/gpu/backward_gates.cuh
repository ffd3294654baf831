// The second pass of `gdn_backward`. A thread takes one head through a tile of rows.
#pragma once

#include "ops/gdn/common/backward.h"
#include "ops/gdn/common/gates.cuh"

namespace samebits::ops::gdn::gpu {

template <GatesConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_backward_gates(const __grid_constant__ Backward p) {
  const Operands& o = p.operands;
  const bool raw = p.totals.vectors > 0;
  const u32 heads = o.heads();
  const u32 tokens = o.sequences.tokens;
  const u32 rows = o.sequences.rows();
  ptx::pdl_wait_and_launch_dependents();
  for (u32 item = blockIdx.x * C.threads + threadIdx.x; item < p.totals.tiles * heads; item += gridDim.x * C.threads) {
    const u32 tile = item / heads;
    const u32 head = item % heads;
    RawGates gates[Backward::tile_rows];
    Gates d_gates[Backward::tile_rows];
#pragma unroll
    for (int i = 0; i < Backward::tile_rows; ++i) {
      const u32 row = lesser(tile * Backward::tile_rows + i, rows - 1);
      gates[i] = RawGates::load(o, row / tokens, row % tokens, head);
      d_gates[i] = p.d_gates[i64{row} * heads + head];
    }
    const float a_log = gates[0].a_log.value(o.a_log.dtype);
    const float dt_bias = gates[0].dt_bias.value(o.dt_bias.dtype);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < Backward::tile_rows; ++i) {
      const u32 row = tile * Backward::tile_rows + i;
      if (row >= rows) break;
      const auto store = [&](const View4& view, float value) {
        recurrent::Scalar::store(recurrent::at(view, row / tokens, row % tokens, head, size_of(view.dtype)), view.dtype,
                                 0, value);
      };
      const GateGradients d = gate_gradients(d_gates[i], raw, gates[i].g.value(o.g.dtype),
                                             gates[i].beta.value(o.beta.dtype), a_log, dt_bias);
      store(p.dg, d.g);
      store(p.dbeta, d.beta);
      sums[0] += d.a_log;
      sums[1] += d.g;
    }
    for (int i = 0; raw && i < 2; ++i) p.totals.of(tile, i)[head] = sums[i];
  }
}

}  // namespace samebits::ops::gdn::gpu
