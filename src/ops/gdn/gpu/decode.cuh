// The recurrence, token by token, on rows of the state that stay in registers from the first token to the last.
//
// Tokens go in batches through three steps, with a barrier between each two. `Batches::prepare` brings them into shared
// memory. `advance` moves the state through them, and leaves each strand's share of the output there. `Batches::finish`
// joins the strands. Only the sum S k lies on the path from one token to the next.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/gdn/gpu/batches.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::gdn {

template <DecodeConfig C>
struct Decode {
  static constexpr int team_rows = C.team_rows();
  static constexpr int pairs = C.terms() / 2;
  static constexpr i64 line_bytes = i64{strands} * piece_bytes;

  using Terms = Strand<C.terms()>;
  using State = Terms[team_rows];
  using StatePiece = recurrent::Packed<C.state, C.piece()>;
  using RawState = StatePiece[team_rows][C.pieces()];
  using RawBatch = typename Batches<C>::Raw;
  using Rows = typename Batches<C>::Rows;
  using Token = typename Batches<C>::Token;

  const DecodeParams& p;
  Batches<C> batches;

  // The two lanes of a pair read the same k and q, which halves the time that shared memory takes for them.
  static constexpr int strand_lanes = 2;  // from one strand to the next
  static SB_INLINE int thread() { return Batches<C>::thread(); }
  static SB_INLINE int strand() { return thread() / strand_lanes % strands; }
  static SB_INLINE int team() { return thread() / (strand_lanes * strands) * strand_lanes + thread() % strand_lanes; }

  static SB_INLINE float from_strand(int apart, float x) {
    return __shfl_xor_sync(core::all_lanes, x, apart * strand_lanes);
  }

  static SB_INLINE void sync() { ptx::named_barrier_sync(0, C.threads()); }

  /// What a thread needs of a token to move the state.
  struct Step {
    Terms k;
    Rows beta_v;  // of scattered rows, only the first
    float decay;
    float minus_beta_decay;

    static SB_INLINE Step of(const Token& token) {
      const Rows& beta_v = token.beta_v[team()];
      return {token.vectors[0].read(strand()), C.scattered() ? Rows{beta_v.of[row_in<C>(strand(), 0)]} : beta_v,
              token.decay, token.minus_beta_decay};
    }
  };

  /// Rounds to the state's type. A token's output doesn't wait for that.
  static SB_INLINE void round(State& to, const State& from) {
    const auto rounded = [](float x) {
      return C.state == DType::f32 ? x : float_of(ptx::pack_pair<DType::bf16>(0, x));
    };
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
#pragma unroll
      for (int i = 0; i < pairs; ++i) to[row].pairs[i] = {rounded(from[row].pairs[i].x), rounded(from[row].pairs[i].y)};
    }
  }

  /// This strand's share of S x.
  static SB_INLINE Rows strand_sums(const State& state, const Terms& x) {
    Rows sums;
#pragma unroll
    for (int row = 0; row < team_rows; ++row) sums.of[row] = state[row].dot(x);
    return sums;
  }

  /// u = beta · (v − decay · S k). Each round leaves half of the scattered rows to the neighbour, until a strand has
  /// the sum of its first row alone.
  static SB_INLINE Rows corrections(const State& state, const Step& step) {
    constexpr int scattered = C.scattered() ? team_rows : 1;
    Rows u = strand_sums(state, step.k);
#pragma unroll
    for (int apart = 1; apart < strands; apart *= 2) {
#pragma unroll
      for (int row = 0; row < team_rows; row += lesser(2 * apart, scattered)) {
        u.of[row] += from_strand(apart, u.of[row + apart % scattered]);
      }
    }
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
      u.of[row] = row % scattered == 0 ? __fmaf_rn(step.minus_beta_decay, u.of[row], step.beta_v.of[row])
                                       : from_strand(row, u.of[0]);
    }
    return u;
  }

  static SB_INLINE void update(State& to, const State& from, const Step& step, const Rows& u) {
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
#pragma unroll
      for (int i = 0; i < pairs; ++i) {
        const ptx::Pair decayed = ptx::multiply(from[row].pairs[i], {step.decay, step.decay});
        to[row].pairs[i] = ptx::fused({u.of[row], u.of[row]}, step.k.pairs[i], decayed);
      }
    }
  }

  /// Leaves this strand's share of S q, and the snapshot.
  SB_INLINE void emit(const State& state, const Terms& q, Token& token) const {
    token.sums[strand()][team()] = strand_sums(state, q);
    if (C.snapshots && token.snapshot != nullptr) store(state, token.snapshot, p.operands.sequences.snapshots);
  }

  SB_INLINE void advance_serial(State& state, Token* batch, int start, int count) const {
#pragma unroll 1
    for (Token* token = batch; token != batch + count; ++token) {
      const Step step = Step::of(*token);
      if (start > 0 || token != batch) round(state, state);
      update(state, state, step, corrections(state, step));
      emit(state, token->vectors[1].read(strand()), *token);
    }
  }

  /// For a warp that has its scheduler to itself: a token's shuffles wait behind the output of the one before. The
  /// first token has none before it, and emits for itself what the second then replaces.
  SB_INLINE void advance_overlapped(State& state, Token* batch, int count) const {
    Step step = Step::of(*batch);
    Token* previous = batch;
    Terms previous_q = {};
    const auto take = [&](Token* token) {
      const Terms q = token->vectors[1].read(strand());
      State held;
      round(held, state);
      const Rows u = corrections(held, step);
      emit(state, previous_q, *previous);
      update(state, held, step, u);
      step = Step::of(token[1]);
      previous = token;
      previous_q = q;
    };
    constexpr int unrolled = C.snapshots ? 1 : 4;  // more would overflow the instruction cache
    Token* token = batch;
#pragma unroll 1
    for (; unrolled > 1 && token + unrolled <= batch + count; token += unrolled) {
#pragma unroll
      for (int i = 0; i < unrolled; ++i) take(token + i);
    }
#pragma unroll 1
    for (; token != batch + count; ++token) take(token);
    emit(state, previous_q, *previous);
  }

  SB_INLINE void advance(State& state, int start) const {
    const recurrent::Sequences& sequences = p.operands.sequences;
    const int count = lesser(batches.span.length - start, C.batch_tokens());
    if constexpr (C.has_producer()) advance_overlapped(state, batches.at(start), count);
    if constexpr (!C.has_producer()) advance_serial(state, batches.at(start), start, count);
    if (start + count == batches.span.length && sequences.update_state) store(state, own_slot(), sequences.state);
  }

  [[nodiscard]] SB_INLINE u8* own_slot() const {
    return recurrent::at(p.operands.sequences.state, batches.span.slot, 0, 0, size_of(C.state));
  }

  /// Calls `visit(row, piece, address)` for this thread's part of a slot that has the strides of `view`.
  template <class Visit>
  SB_INLINE void for_own_pieces(u8* slot, const View4& view, Visit visit) const {
    const i64 row_bytes = view.stride[2] * size_of(C.state);
    u8* first = slot + batches.head * view.stride[1] * size_of(C.state) +
                (batches.first_row + team() * team_rows) * row_bytes + i64{strand()} * piece_bytes;
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
      u8* address = first + static_cast<u32>(row_in<C>(strand(), row)) * row_bytes;
#pragma unroll
      for (int i = 0; i < C.pieces(); ++i) visit(row, i, address + i * line_bytes);
    }
  }

  SB_INLINE void load(RawState& raw) const {
    if (!batches.span.has_state) return;
    for_own_pieces(own_slot(), p.operands.sequences.state,
                   [&](int row, int i, const u8* from) { ptx::load_streaming(from, raw[row][i].words); });
  }

  static SB_INLINE void widen(State& state, const RawState& raw) {
#pragma unroll
    for (int row = 0; row < team_rows; ++row) state[row] = Terms::of(raw[row]);
  }

  SB_INLINE void store(const State& state, u8* slot, const View4& view) const {
    for_own_pieces(slot, view, [&](int row, int i, u8* to) {
      const ptx::Pair* own = state[row].pairs + i * C.piece() / 2;
      ptx::store_streaming(to, StatePiece::of([&](int j) { return j % 2 == 0 ? own[j / 2].x : own[j / 2].y; }).words);
    });
  }

  /// One warp asks L2 for the rows of the state, and for the first tokens.
  SB_INLINE void prefetch() const {
    const Operands& o = p.operands;
    const recurrent::Span& span = batches.span;
    const int lane = core::lane_index();
    if (span.padding() || span.length == 0) return;
    if (span.has_state) {
#pragma unroll
      for (int row = 0; row < C.rows(); row += core::warp_threads / C.pieces()) {
        const u8* from = recurrent::at(o.sequences.state, span.slot, batches.head,
                                       batches.first_row + row + lane / C.pieces(), size_of(C.state));
        ptx::prefetch_to_l2(from + lane % C.pieces() * line_bytes);
      }
    }
    const int token = span.first + lesser(lane / 4, span.length - 1);
    const u32 key_head = p.ratio.quotient(static_cast<int>(batches.head));
    const i64 line = lane % (C.key_dim / 64) * line_bytes;
    ptx::prefetch_to_l2(recurrent::at(o.k, span.batch, token, key_head, 2) + line);
    ptx::prefetch_to_l2(recurrent::at(o.q, span.batch, token, key_head, 2) + line);
    ptx::prefetch_to_l2(recurrent::at(o.v, span.batch, token, batches.head, 2) + i64{2} * batches.first_row);
  }

  /// One warpgroup takes all three steps, and other blocks hide its loads. `meanwhile` runs after the first loads.
  SB_INLINE void run_alone(auto meanwhile) const {
    RawBatch batch;
    RawState raw;
    State state;
    batches.load(batch, 0);
    load(raw);
    meanwhile();
    batches.prepare(batch, 0);
    sync();
    widen(state, raw);
    int start = 0;
    for (;; start += C.batch_tokens()) {
      const int next = start + C.batch_tokens();
      advance(state, start);
      if (next >= batches.span.length) break;
      RawBatch following;
      batches.load(following, next);
      sync();
      batches.finish(start);
      batches.prepare(following, next);
      sync();
    }
    sync();
    batches.finish(start);
  }

  SB_INLINE void carry_state() const {
    RawState raw;
    State state;
    load(raw);
    sync();
    widen(state, raw);
    for (int start = 0; start < batches.span.length; start += C.batch_tokens()) {
      advance(state, start);
      sync();
    }
  }

  /// While the state moves through one batch, finishes the one before it, prepares the next, and loads a fourth.
  SB_INLINE void produce_tokens() const {
    constexpr int size = C.batch_tokens();
    RawBatch batch;
    batches.load(batch, 0);
    for (int start = 0;; start += size) {
      if (start >= 2 * size) batches.finish(start - 2 * size);
      if (start - size >= batches.span.length) return;
      batches.prepare(batch, start);
      batches.load(batch, start + size);
      sync();
    }
  }
};

template <DecodeConfig C>
__global__ void __launch_bounds__(C.threads(), C.blocks_per_sm()) gdn_decode(const __grid_constant__ DecodeParams p) {
  const recurrent::Sequences& sequences = p.operands.sequences;
  const int warp = core::warp_index();
  const auto body_of = [&](u32 item) -> Decode<C> {
    const auto [rank, head, slice] = p.items.at(item);
    const int index = C.has_producer() && p.spans == Spans::long_ones
                          ? recurrent::find_long_span(sequences, rank, p.long_tokens)
                          : rank;
    return {p,
            {p, index < 0 ? recurrent::Span() : sequences.span(index), static_cast<u32>(head),
             static_cast<u32>(slice * C.rows()), warp % core::warpgroup_warps}};
  };
  // A block's loads come in a burst, and it computes in between. To keep DRAM busy meanwhile, each block prefetches for
  // a later one. The first ones do so for themselves while the previous kernel drains (PDL). That may still be writing
  // the indices, but a wrong one only wastes the prefetch, and they are read again after the wait.
  constexpr bool prefetches = C.split == Split::steps;
  if (prefetches && warp == 2 && blockIdx.x < p.resident) body_of(blockIdx.x).prefetch();
  ptx::pdl_wait_and_launch_dependents();
  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const Decode<C> body = body_of(item);
    const recurrent::Span& span = body.batches.span;
    if (span.length == 0 || (p.spans == Spans::short_ones && span.length >= p.long_tokens)) continue;
    if (span.padding()) {
      if (warp < core::warpgroup_warps) body.batches.write_zeros();
    } else if constexpr (C.has_producer()) {
      warp < core::warpgroup_warps ? body.produce_tokens() : body.carry_state();
    } else {
      body.run_alone([&] {
        if (prefetches && warp == 0 && item + p.lead < p.items.count) body_of(item + p.lead).prefetch();
      });
    }
  }
}

}  // namespace samebits::ops::gdn
