// The portable form of ../../sm90/backward/sweep.cuh, which has the algebra. It writes the same slabs.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/gdn/common/backward/pass.cuh"
#include "ops/gdn/common/slice.cuh"
#include "ops/gdn/sm80/backward/config.h"
#include "ops/gdn/sm80/pipeline.cuh"
#include "ops/gdn/sm80/products.cuh"

namespace samebits::ops::gdn::sm80::backward {

template <SweepConfig C, bool Reverse>
struct Sweep {
  static_assert(core::fits_shared_memory<C.shared_bytes(), least_shared_bytes>());

  using Chunks = Pipeline<C.chunks()>;
  using Stage = Chunks::Stage;
  using Mma = Products<C.input>;
  using Operand = Fragments<C.input>;
  using State = float[C.key_dim / 2];
  using Sums = float[chunk_tokens / 2];

  const Params& p;
  const Pass& pass;
  int warp;

  static SB_INLINE ColumnFactors<> factors(int part) { return ColumnFactors<>({Chunks::record() + part}); }

  /// One of the record's matrices as an operand. The reverse sweep takes its transpose.
  static SB_INLINE auto matrix(int part) {
    return [=](int block, int step) {
      const int offset =
          (Reverse ? step : block) * Record::row_pitch + (Reverse ? block : step) * Record::quarter_bytes;
      return Mma::template load_quarters<Record::row_pitch, Reverse>(Chunks::record() + part + 2 * offset);
    };
  }

  /// Stores the warp's rows of a panel. They are adjacent in a tile, so they leave shared memory in whole lines.
  SB_INLINE void store_panel(const Operand& rows, u8* to) const {
    constexpr int warp_bytes = core::warp_rows * square.row_bytes();
    const Tile<square> panel = {ptx::shared_base() + C.chunks().bytes()};
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) panel.store(rows.words[step], warp * core::warp_rows, step);
    __syncwarp();
    const int own = warp * warp_bytes + 16 * core::lane_index();
#pragma unroll
    for (int first = 0; first < warp_bytes; first += 16 * core::warp_threads) {
      u32 words[4];
      ptx::load_u32x4(panel.address + own + first, words);
      ptx::store_u32x4(to + own + first, words);
    }
    __syncwarp();
  }

  /// Rounds the state, puts it in the slab, and adds its product with Kᵀ to the sums.
  SB_INLINE void read_state(const State& state, Sums& sums, Stage stage, u8* slab) const {
#pragma unroll
    for (int panel = 0; panel < C.key_dim / square.columns; ++panel) {
      const Operand rounded = Operand::of([&](int i) { return state[panel * square.columns / 2 + i]; });
      store_panel(rounded, slab + i64{panel} * square.bytes());
      Mma::add(sums, rounded, Mma::rows_of(stage.keys()), panel * chunk_steps);
    }
  }

  /// Takes the sums to Eᵀ or Xᵀ.
  static SB_INLINE void correct(Sums& sums, const Operand& values) {
    const ColumnFactors<> reading = factors(Reverse ? Record::carry_factors : Record::key_factors);
#pragma unroll
    for (int i = 0; i < chunk_tokens / 2; ++i) {
      sums[i] = Reverse ? reading[i] * sums[i] : __fmaf_rn(-reading[i], sums[i], values[i]);
    }
    const ColumnFactors<> beta = factors(Record::betas);
    Mma::add(sums, Operand::of([&](int i) { return sums[i] * beta[i]; }), matrix(Record::solver));
    if constexpr (Reverse) Mma::add(sums, values, matrix(Record::scores));
  }

  SB_INLINE void take_chunk(State& state, Stage stage, u8* slab) const {
    Sums sums = {};
    read_state(state, sums, stage, slab);
    Chunks::wait_for_rest();
    const Operand values = Mma::template own_rows<true>(Chunks::values(), warp);
    const float decay = ptx::load_f32(Chunks::record() + Record::decay);
#pragma unroll
    for (float& entry : state) entry *= decay;
    if constexpr (Reverse) {
      const ColumnFactors<> query_factors = factors(Record::query_factors);
      Mma::add(state, Operand::of([&](int i) { return values[i] * query_factors[i]; }),
               Mma::columns_of(stage.queries()));
    }
    correct(sums, values);

    const ColumnFactors<> beta = factors(Record::betas);
    const auto kept = [&](int i) {
      return Reverse ? sums[i] * ValueFactor{bits_of(p.scale * beta[i])}.significand() : sums[i];
    };
    Chunks::put_results(Operand::of(kept), warp);
    const ColumnFactors<> writing = factors(Reverse ? Record::key_factors : Record::carry_factors);
    Mma::add(state, Operand::of([&](int i) { return sums[i] * ((Reverse ? -beta[i] : beta[i]) * writing[i]); }),
             Mma::columns_of(stage.keys()));
    Chunks::for_each_result([&](const u32(&words)[4], int token, int byte) {
      ptx::store_u32x4(slab + C.chunks().key_tile.bytes() + core::offset_in<square>(token, byte), words);
    });
  }

  SB_INLINE void carry() const {
    using Chunk = recurrent::TokenTile;
    const int key_head = pass.head / p.operands.ratio;
    const Slice slice = {.span = pass.span, .head = pass.head, .first_row = pass.slice * slice_rows};
    State state = {};
    if (!Reverse && pass.span.has_state) slice.load<C.state>(state, p.operands.sequences, warp);
    const auto tile = [&](const Chunk& chunk) { return pass.first_tile + chunk.start / chunk_tokens; };
    const auto load_vectors = [&](const Chunk& chunk, Stage stage) {
      load_tokens(stage.keys(), p.k, chunk, key_head);
      if constexpr (Reverse) load_tokens(stage.queries(), p.q, chunk, key_head);
    };
    const auto load_rest = [&](const Chunk& chunk) {
      load_tokens(Chunks::values(), Reverse ? p.grad : p.v, chunk, pass.head, slice.first_row);
      load_bytes<(Reverse ? Record::bytes : Record::scores)>(Chunks::record(), p.record(tile(chunk), pass.head));
    };
    Chunks::template run<Reverse>(pass.span, load_vectors, load_rest, [&](const Chunk& chunk, Stage stage) {
      take_chunk(state, stage, p.slab(tile(chunk), pass.head, pass.slice, Reverse));
    });
  }
};

template <SweepConfig C>
__global__ void __launch_bounds__(block_threads, 1) gdn_backward_sweep_sm80(const __grid_constant__ Params p) {
  const int warp = core::warp_index();
  ptx::pdl_wait_and_launch_dependents();
  for_each_pass(p, [&](const Pass& pass) {
    pass.reverse ? Sweep<C, true>{p, pass, warp}.carry() : Sweep<C, false>{p, pass, warp}.carry();
  });
}

}  // namespace samebits::ops::gdn::sm80::backward
