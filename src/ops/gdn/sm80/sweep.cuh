// The portable form of ../sm90/sweep.cuh, which has the algebra. Each of four warps keeps 16 rows of the state in its
// sums, and the warps share only the tiles that they read.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/gdn/common/slice.cuh"
#include "ops/gdn/sm80/pipeline.cuh"
#include "ops/gdn/sm80/products.cuh"

namespace samebits::ops::gdn::sm80 {

template <SweepConfig C>
struct Sweep {
  static_assert(core::fits_shared_memory<C.shared().bytes(), least_shared_bytes>());

  using Chunks = Pipeline<C.shared()>;
  using Stage = Chunks::Stage;
  using Mma = Products<C.input>;
  using Operand = Fragments<C.input>;
  using State = float[C.key_dim / 2];
  using Sums = float[chunk_tokens / 2];

  const PrefillParams& p;
  const Slice& slice;
  int warp;

  static SB_INLINE Factors factors(int part) { return {Chunks::record() + Record::packed_factors + part}; }

  /// The zeros above the diagonal are multiplied too, as on Hopper, so that a NaN spreads as it does there.
  static SB_INLINE auto triangle(int matrix) {
    return [=](int block, int step) -> Mma::Block {
      if (step > block) return {};
      return Mma::template load_quarters<Record::row_pitch>(Chunks::record() + matrix +
                                                            Record::packed_offset(block, step));
    };
  }

  /// Adds R · solverᵀ, where `recalled` is S Kᵀ.
  SB_INLINE void correct(Sums& corrections, const Sums& recalled) const {
    const Operand values = Mma::template own_rows<true>(Chunks::values(), warp);
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      const ColumnFactors<1> key_factors(factors(Record::key_factors), step);
      const auto residual = [&](int i) {
        return __fmaf_rn(-key_factors[i], recalled[8 * step + i], values[8 * step + i]);
      };
      Mma::add(corrections, Mma::Block::of(residual), triangle(Record::solver), step);
    }
  }

  SB_INLINE void take_chunk(State& state, Stage stage) const {
    Sums recalled = {};
    Sums out = {};
#pragma unroll
    for (int step = 0; step < C.key_dim / 16; ++step) {
      const auto rounded = Mma::Block::of([&](int i) { return state[8 * step + i]; });
      Mma::add(recalled, rounded, Mma::rows_of(stage.keys()), step);
      Mma::add(out, rounded, Mma::rows_of(stage.queries()), step);
    }
    Chunks::wait_for_rest();
    Sums corrections = {};
    correct(corrections, recalled);

    const ColumnFactors<> query_factors(factors(Record::query_factors));
#pragma unroll
    for (int i = 0; i < chunk_tokens / 2; ++i) out[i] *= query_factors[i];
    Mma::add(out, Operand::of([&](int i) { return corrections[i]; }), triangle(Record::scores));
    Chunks::put_results(Operand::of([&](int i) { return out[i]; }), warp);

    // Without the branch, ptxas gives the decayed state other registers, and a wide one spills.
    if (const float decay = ptx::load_f32(factors(Record::decay).address); decay != 1) {
#pragma unroll
      for (float& entry : state) entry *= decay;
    }
    const ColumnFactors<> carry_factors(factors(Record::carry_factors));
    Mma::add(state, Operand::of([&](int i) { return corrections[i] * carry_factors[i]; }),
             Mma::columns_of(stage.keys()));
  }

  /// Stores 16 bytes of the slice's output for one of the span's tokens.
  SB_INLINE void store(const u32 (&words)[4], int token, int byte) const {
    const recurrent::Span& span = slice.span;
    u8* to =
        recurrent::at(p.operands.out, span.batch, span.first + token, slice.head, 2) + (2 * slice.first_row + byte);
    if (p.aligned) return ptx::store_streaming(to, words);
#pragma unroll
    for (int i = 0; i < 8; ++i) reinterpret_cast<u16*>(to)[i] = static_cast<u16>(words[i / 2] >> i % 2 * 16);
  }

  SB_INLINE void store_zeros() const {
    constexpr int pieces = square.row_bytes() / 16;
#pragma unroll 1
    for (u32 token = threadIdx.x / pieces; token < static_cast<u32>(slice.span.length);
         token += block_threads / pieces) {
      store({}, static_cast<int>(token), ptx::fresh_thread_index() % pieces * 16);
    }
  }

  SB_INLINE void carry() const {
    using Chunk = recurrent::TokenTile;
    const recurrent::Sequences& sequences = p.operands.sequences;
    const int first_tile = sequences.first_tile(slice.index, chunk_tokens);
    const int key_head = slice.head / p.operands.ratio;
    State state = {};
    if (slice.span.has_state) slice.load<C.state>(state, sequences, warp);
    const auto load_vectors = [&](const Chunk& chunk, Stage stage) {
      load_tokens(stage.keys(), p.k, chunk, key_head);
      load_tokens(stage.queries(), p.q, chunk, key_head);
    };
    const auto load_rest = [&](const Chunk& chunk) {
      load_tokens(Chunks::values(), p.v, chunk, slice.head, slice.first_row);
      load_bytes<Record::bytes>(Chunks::record(), p.record(first_tile + chunk.start / chunk_tokens, slice.head));
    };
    Chunks::run(slice.span, load_vectors, load_rest, [&](const Chunk& chunk, Stage stage) {
      take_chunk(state, stage);
      Chunks::for_each_result([&](const u32(&words)[4], int token, int byte) {
        if (token < chunk.length) store(words, chunk.start + token, byte);
      });
    });
    if (sequences.update_state) slice.store<C.state>(state, sequences, warp);
  }
};

template <SweepConfig C>
__global__ void __launch_bounds__(block_threads, 1) gdn_sweep_sm80(const __grid_constant__ PrefillParams p) {
  const int warp = core::warp_index();
  ptx::pdl_wait_and_launch_dependents();
  for_each_slice(p, [&](const Slice& slice) {
    const Sweep<C> body = {p, slice, warp};
    slice.span.padding() ? body.store_zeros() : body.carry();
  });
}

}  // namespace samebits::ops::gdn::sm80
