// The second kernel of the backward pass carries the state S forward again, and its gradient H back. Neither needs the
// other, so they run side by side, a block for each slice. As in the forward pass, the slice's rows are on the left of
// every product, and the factors go across with the tokens:
//
//   forward   R = Vᵀ − S Kᵀ · key_factors     Eᵀ = R + R · beta · Yᵀ
//             S ← decay · S + Eᵀ · beta · carry_factors · K
//   reverse   R = H Kᵀ · carry_factors        Xᵀ = R + R · beta · Y + dOᵀ · scores
//             H ← decay · H + dOᵀ · query_factors · Q − Xᵀ · beta · key_factors · K
//
// One warp loads, and one sends each chunk's slab to the workspace.
#pragma once

#include "device/core/ring.cuh"
#include "device/ptx/bulk.cuh"
#include "ops/gdn/common/backward/pass.cuh"
#include "ops/gdn/sm90/backward/config.h"
#include "ops/gdn/sm90/fragments.cuh"
#include "ops/recurrent/packed.cuh"

namespace samebits::ops::gdn::sm90::backward {

template <SweepConfig C>
struct Sweep {
  static_assert(core::fits_shared_memory<C.shared().bytes>());

  using KeyTile = core::SharedTile<C.key_tile()>;
  using ValueTile = core::SharedTile<C.value_tile()>;
  using Stages = core::Ring<C.stages(), C.stage_bytes(), false>;
  using Slabs = core::Ring<C.slabs(), slab_bytes(C.key_dim), false>;
  using State = float[C.key_dim / 2];
  using Sums = float[chunk_tokens / 2];
  using Operand = Fragments<C.input>;

  static constexpr int among_consumers = 1;  // a named barrier

  struct Stage {
    u32 address;

    [[nodiscard]] SB_INLINE KeyTile keys() const { return {address}; }
    [[nodiscard]] SB_INLINE ValueTile values() const { return {address + C.key_tile().bytes()}; }
    [[nodiscard]] SB_INLINE KeyTile queries() const { return {values().address + C.value_tile().bytes()}; }
    [[nodiscard]] SB_INLINE u32 record() const { return address + C.record_offset(); }
    [[nodiscard]] SB_INLINE ColumnFactors<> factors(int part) const { return ColumnFactors<>({record() + part}); }
  };

  static SB_INLINE void load_chunks(const Params& p, Stages ring) {
    for_each_pass(p, [&](const Pass& item) {
      const int batch = static_cast<int>(item.span.batch);
      const int key_head = item.head / p.operands.ratio;
      const int record_bytes = item.reverse ? Record::bytes : Record::scores;
      const int tile_bytes = C.record_offset() - (item.reverse ? 0 : C.key_tile().bytes());
      item.for_each_chunk([&](int chunk) {
        const Stage stage = {ring.address()};
        const int token = item.span.first + chunk * chunk_tokens;
        ring.fill(tile_bytes + record_bytes, [&](u32 barrier) {
          stage.keys().template load<1>(p.k, {batch, token, key_head, 0}, barrier);
          if (item.reverse) stage.queries().template load<1>(p.q, {batch, token, key_head, 0}, barrier);
          stage.values().template load<1>(item.reverse ? p.grad : p.v,
                                          {batch, token, item.head, item.slice * slice_rows}, barrier);
          ptx::bulk_load(stage.record(), p.record(item.first_tile + chunk, item.head), record_bytes, barrier);
        });
      });
    });
  }

  /// One thread runs this.
  static SB_INLINE void store_slabs(const Params& p, Slabs ring) {
    for_each_pass(p, [&](const Pass& item) {
      item.for_each_chunk([&](int chunk) {
        ring.wait_until_full();
        ptx::bulk_store(p.slab(item.first_tile + chunk, item.head, item.slice, item.reverse), ring.address(),
                        slab_bytes(C.key_dim));
        ptx::tma_store_commit();
        ptx::tma_store_wait_read<0>();
        ring.release_and_advance();
      });
    });
  }

  /// Describes each step of a record's matrix, as `core::SharedTile` does but with no swizzle. The first distance is
  /// between quarters along the sum, and the second across it.
  template <bool Transposed>
  static SB_INLINE auto steps_of(u32 matrix) {
    return [start = matrix / 16 & 0x3fff](int step) -> ptx::Descriptor {
      constexpr u32 along = (Transposed ? Record::row_pitch : Record::quarter_bytes) / 16;
      constexpr u32 across = (Transposed ? Record::quarter_bytes : Record::row_pitch) / 16;
      return {start + (2 * step * along | along << 16), across};
    };
  }

  /// Rounds the state, puts it in the slab, and issues its product with Kᵀ. A wide one goes in parts, to save
  /// registers.
  static SB_INLINE void read_state(const State& state, Sums& sums, KeyTile keys, u32 slab, int warp) {
    constexpr int steps = C.key_dim > 128 ? 4 : C.key_dim / 16;
#pragma unroll
    for (int first = 0; first < C.key_dim / 16; first += steps) {
      if (first > 0) ptx::wgmma_wait<0>();
      auto part = Fragments<C.input, steps>::of([&](int i) { return state[8 * first + i]; });
#pragma unroll
      for (int step = 0; step < steps; ++step) ptx::stmatrix(slab + part_of(warp, first + step), part.words[step]);
      part.multiply(sums, [&](int step) { return keys.k_major(first + step); }, first > 0);
    }
  }

  /// Issues state += value · tile.
  template <class Value>
  static SB_INLINE void update(State& state, KeyTile tile, Value value) {
    Operand::of(value).template multiply<true>(state, [&](int step) { return tile.mn_major(step); }, true);
  }

  template <bool Reverse>
  static SB_INLINE void take_chunk(State& state, Stage stage, const Slabs& slabs, float scale, int warp) {
    Sums sums;
    read_state(state, sums, stage.keys(), slabs.address(), warp);
    Operand values;
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      ptx::ldmatrix_trans(stage.values().address + transposed_part(warp, step), values.words[step]);
    }
    const float decay = ptx::load_f32(stage.record() + Record::decay);
#pragma unroll
    for (float& entry : state) entry *= decay;
    if constexpr (Reverse) {
      const ColumnFactors<> factors = stage.factors(Record::query_factors);
      update(state, stage.queries(), [&](int i) { return values[i] * factors[i]; });
    }

    const ColumnFactors<> reading = stage.factors(Reverse ? Record::carry_factors : Record::key_factors);
    const ColumnFactors<> beta = stage.factors(Record::betas);
    wait<Reverse ? 1 : 0>(sums);
#pragma unroll
    for (int i = 0; i < chunk_tokens / 2; ++i) {
      sums[i] = Reverse ? reading[i] * sums[i] : __fmaf_rn(-reading[i], sums[i], values[i]);
    }
    if constexpr (Reverse) values.fence_operands();
    Operand::of([&](int i) {
      return sums[i] * beta[i];
    }).template start<Reverse>(sums, steps_of<Reverse>(stage.record() + Record::solver), true);
    Reverse ? values.template finish<true>(sums, steps_of<true>(stage.record() + Record::scores)) : ptx::wgmma_commit();

    const ColumnFactors<> writing = stage.factors(Reverse ? Record::key_factors : Record::carry_factors);
    wait<0>(sums, state);
    update(state, stage.keys(), [&](int i) { return sums[i] * ((Reverse ? -beta[i] : beta[i]) * writing[i]); });
    const Operand kept = Operand::of(
        [&](int i) { return Reverse ? sums[i] * ValueFactor{bits_of(scale * beta[i])}.significand() : sums[i]; });
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      ptx::stmatrix_trans(slabs.address() + C.key_tile().bytes() + transposed_part(warp, step), kept.words[step]);
    }
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(slabs.full_barrier());
    wait<0>(state);
  }

  static SB_INLINE void load_start(State& state, const Params& p, const Pass& item, int warp) {
    using Pair = recurrent::Packed<C.state, 2>;
#pragma unroll
    for (int i = 0; i < C.key_dim / 2; i += 2) {
      const u8* row = recurrent::at(p.operands.sequences.state, item.span.slot, item.head,
                                    item.slice * slice_rows + row_of(warp, i), size_of(C.state));
      const Pair pair = Pair::load(row + i64{column_of(i)} * size_of(C.state));
      state[i] = pair[0];
      state[i + 1] = pair[1];
    }
  }

  template <bool Reverse>
  static SB_INLINE void carry(const Params& p, const Pass& item, Stages& stages, Slabs& slabs, int warp) {
    State state = {};
    if (!Reverse && item.span.has_state) load_start(state, p, item, warp);
    item.for_each_chunk([&](int chunk) {
      stages.wait_until_full();
      if (const int tokens = item.span.length - chunk * chunk_tokens; tokens < chunk_tokens) {
        clear_tail<core::warpgroup_threads>(stages.address(), C.record_offset(), tokens, among_consumers);
      }
      slabs.wait_until_empty();
      take_chunk<Reverse>(state, {stages.address()}, slabs, p.scale, warp);
      ptx::mbarrier_arrive(stages.empty_barrier());
      stages.advance();
      slabs.advance();
    });
  }
};

template <SweepConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_backward_sweep(const __grid_constant__ Params p) {
  using Body = Sweep<C>;
  const u32 shared = ptx::shared_base();
  typename Body::Stages stages(shared, shared + C.shared().stage_barriers);
  typename Body::Slabs slabs(shared + C.shared().slabs, shared + C.shared().slab_barriers);
  const auto set_up = [&] {
    if (threadIdx.x != 0) return;
    stages.init(core::warpgroup_threads);
    slabs.init(1, core::warpgroup_threads);
  };
  const auto produce = [&](int warp) {
    if (warp == 0) Body::load_chunks(p, stages);
    if (warp == 1 && core::lane_index() == 0) Body::store_slabs(p, slabs);
  };
  const auto consume = [&](int warp) {
    for_each_pass(p, [&](const Pass& item) {
      if (item.reverse) return Body::template carry<true>(p, item, stages, slabs, warp);
      Body::template carry<false>(p, item, stages, slabs, warp);
    });
  };
  core::run_roles<2, 1, 255>(set_up, produce, consume);
}

}  // namespace samebits::ops::gdn::sm90::backward
