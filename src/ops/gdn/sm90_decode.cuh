// The recurrence, token by token, on rows of the state that stay in registers from the first token to the last.
//
// Tokens go in batches through three steps, with a barrier between each two. `prepare` normalizes q and k and works out
// the gates, into shared memory. `advance` moves the state through them, and leaves each strand's share of the output
// there. `finish` joins the strands. Only the sum S k lies on the path from one token to the next.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/f32x2.cuh"
#include "device/ptx/global.cuh"
#include "ops/gdn/config.h"
#include "ops/gdn/gates.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::gdn {

template <DecodeConfig C>
struct Decode {
  static constexpr int team_rows = C.team_rows();
  static constexpr int terms = C.key_dim / strands;
  static constexpr int piece = piece_bytes / size_of(C.state);
  static constexpr int pieces = terms / piece;
  static constexpr i64 line_bytes = i64{strands} * piece_bytes;

  using Pair = ptx::Pair;
  using Strand = Pair[terms / 2];
  using State = Strand[team_rows];
  using StatePiece = recurrent::Packed<C.state, piece>;
  using RawState = StatePiece[team_rows][pieces];
  using InputPiece = recurrent::Packed<C.input, piece>;
  using Element = recurrent::Packed<C.input, 1>;

  struct alignas(4 * team_rows) Rows {
    float of[team_rows];
  };

  struct Token {
    float4 vectors[2][terms / 4][strands];  // k, then q
    Rows beta_v[C.teams];
    Rows sums[strands][C.sums_pitch() / team_rows];
    float decay;
    float minus_beta_decay;
    u8* snapshot;
  };
  static_assert(sizeof(Token) == C.token_bytes());
  static_assert(core::fits_shared_memory<C.shared_bytes(2 * C.batch_tokens())>());

  /// A thread's share of a batch, as loaded: a strand of k or q in each pass, and some rows of one token's v.
  struct RawBatch {
    InputPiece vectors[C.passes()][pieces];
    Element v[C.passes()][team_rows];
    RawGates gates;
  };

  const DecodeParams& p;
  recurrent::Span span;
  u32 head;
  u32 first_row;
  int warp;  // within its warpgroup

  // The two lanes of a pair read the same k and q, which halves the time that shared memory takes for them.
  static constexpr int strand_lanes = 2;  // from one to the next
  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x % core::warpgroup_threads); }
  static SB_INLINE int strand() { return thread() / strand_lanes % strands; }
  static SB_INLINE int team() { return thread() / (strand_lanes * strands) * strand_lanes + thread() % strand_lanes; }

  static SB_INLINE Token* batch_at(int start) {
    extern __shared__ float4 token_memory[];
    return reinterpret_cast<Token*>(token_memory) + (C.spread ? start % (2 * C.batch_tokens()) : 0);
  }

  static SB_INLINE void sync() { ptx::barrier_sync(0, C.threads()); }

  static SB_INLINE float strand_sum(const Strand& a, const Strand& b) {
    Pair sum = {0, 0};
#pragma unroll
    for (int i = 0; i < terms / 2; ++i) sum = ptx::fused(a[i], b[i], sum);
    return sum.x + sum.y;
  }

  /// Every strand gets the sum. Neighbours are `Distance` lanes apart.
  template <int Distance>
  static SB_INLINE float join_lanes(float sum) {
#pragma unroll
    for (int step = 1; step < strands; step *= 2) sum += __shfl_xor_sync(core::all_lanes, sum, step * Distance);
    return sum;
  }

  // In a pass, 8 lanes take a token's k and 8 its q. A warp stays whole, for its shuffles, and repeats the span's last
  // token in places past its end.
  [[nodiscard]] SB_INLINE bool has_vectors(int start) const { return start + 2 * warp < span.length; }
  static SB_INLINE int vector_place(int pass) { return pass * C.pass_tokens + thread() / (2 * strands); }
  static SB_INLINE int is_q() { return thread() / strands % 2; }

  // The gates, v and the output take one pass. They go to the threads in reverse, so that a few tokens have their gates
  // worked out in other warps than their norms.
  static constexpr int value_lanes = C.teams / C.passes();
  static SB_INLINE int value_place() { return C.batch_tokens() - 1 - thread() / value_lanes; }
  static SB_INLINE int value_team(int i) { return thread() % value_lanes * C.passes() + i; }
  [[nodiscard]] SB_INLINE bool has_values(int start) const { return start + value_place() < span.length; }

  [[nodiscard]] SB_INLINE u16* value_rows(const View4& view, int start) const {
    u8* row = recurrent::at(view, span.batch, span.first + start + value_place(), head, 2);
    return reinterpret_cast<u16*>(row) + (first_row + value_team(0) * team_rows);
  }

  SB_INLINE void load(RawBatch& raw, int start) const {
    const Operands& o = p.operands;
    if (has_vectors(start)) {
      const u32 key_head = p.ratio.quotient(static_cast<int>(head));
      const u8* head_start =
          is_q() != 0 ? recurrent::at(o.q, span.batch, 0, key_head, 2) : recurrent::at(o.k, span.batch, 0, key_head, 2);
      const u16* first = reinterpret_cast<const u16*>(head_start) + column_of(C.state, thread() % strands, 0);
      const i64 stride = is_q() != 0 ? o.q.stride[1] : o.k.stride[1];
      const auto read_all = [&](auto read_piece) {
#pragma unroll
        for (int pass = 0; pass < C.passes(); ++pass) {
          const u32 token = span.first + lesser(start + vector_place(pass), span.length - 1);
          const u16* from = first + token * stride;
#pragma unroll
          for (int i = 0; i < pieces; ++i) raw.vectors[pass][i] = read_piece(from + column_of(C.state, 0, i * piece));
        }
      };
      p.aligned ? read_all([](const u16* from) { return InputPiece::load(from); })
                : read_all([](const u16* from) { return InputPiece::of_codes([&](int i) { return u32{from[i]}; }); });
    }
    if (!has_values(start)) return;
    const u16* v = value_rows(o.v, start);
#pragma unroll
    for (int i = 0; i < C.passes() * team_rows; ++i) raw.v[i / team_rows][i % team_rows] = Element::load(v + i);
    raw.gates = RawGates::load(o, span.batch, span.first + start + value_place(), head);
  }

  static SB_INLINE void widen(Strand& x, const auto& raw) {
#pragma unroll
    for (int i = 0; i < terms; i += 2) x[i / 2] = {raw[i / piece][i % piece], raw[i / piece][i % piece + 1]};
  }

  SB_INLINE void prepare_vectors(const RawBatch& raw, int start) const {
    Strand x[C.passes()];
    float squares[C.passes()];
#pragma unroll
    for (int pass = 0; pass < C.passes(); ++pass) {
      widen(x[pass], raw.vectors[pass]);
      squares[pass] = join_lanes<1>(strand_sum(x[pass], x[pass]));
    }
    // Each lane finds one pass's factor, so that the slow root and division are taken only once.
    const float own = thread() % C.passes() == 0 ? squares[0] : squares[C.passes() - 1];
    const float own_factor = (p.operands.l2norm ? inverse_norm(own) : 1.0F) * (is_q() != 0 ? p.operands.scale : 1.0F);
#pragma unroll
    for (int pass = 0; pass < C.passes(); ++pass) {
      const float factor = C.passes() == 1 ? own_factor : __shfl_sync(core::all_lanes, own_factor, pass, C.passes());
      Token& token = batch_at(start)[vector_place(pass)];
#pragma unroll
      for (int i = 0; i < terms; i += 4) {
        const Pair first = ptx::multiply(x[pass][i / 2], {factor, factor});
        const Pair second = ptx::multiply(x[pass][i / 2 + 1], {factor, factor});
        token.vectors[is_q()][i / 4][thread() % strands] = {first.x, first.y, second.x, second.y};
      }
    }
  }

  SB_INLINE void prepare(const RawBatch& raw, int start) const {
    if (has_vectors(start)) prepare_vectors(raw, start);
    if (!has_values(start)) return;
    Token& token = batch_at(start)[value_place()];
    const Gates gates = raw.gates.finish(p.operands);
#pragma unroll
    for (int i = 0; i < C.passes(); ++i) {
      Rows beta_v;
#pragma unroll
      for (int row = 0; row < team_rows; ++row) beta_v.of[row] = gates.beta * raw.v[i][row][0];
      token.beta_v[value_team(i)] = beta_v;
    }
    if (value_team(0) != 0) return;
    token.decay = elementary::exp(gates.log_decay);
    token.minus_beta_decay = -gates.beta * token.decay;
    if constexpr (C.snapshots)
      token.snapshot = p.operands.sequences.snapshot(span.sequence, start + value_place(), size_of(C.state));
  }

  static SB_INLINE void read(Strand& x, const float4 (&vector)[terms / 4][strands]) {
#pragma unroll
    for (int i = 0; i < terms / 4; ++i) {
      const float4 four = vector[i][strand()];
      x[2 * i] = {four.x, four.y};
      x[2 * i + 1] = {four.z, four.w};
    }
  }

  /// To the state's type, which a token's output doesn't wait for.
  static SB_INLINE void round(State& to, const State& from) {
    const auto rounded = [](float x) {
      return C.state == DType::f32 ? x : float_of(ptx::pack_pair<DType::bf16>(0, x));
    };
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
#pragma unroll
      for (int i = 0; i < terms / 2; ++i) to[row][i] = {rounded(from[row][i].x), rounded(from[row][i].y)};
    }
  }

  /// u = beta · (v − decay · S k)
  static SB_INLINE Rows corrections(const State& state, const Strand& k, const Token& token) {
    Rows u = token.beta_v[team()];
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
      u.of[row] = __fmaf_rn(token.minus_beta_decay, join_lanes<strand_lanes>(strand_sum(state[row], k)), u.of[row]);
    }
    return u;
  }

  static SB_INLINE void update(State& to, const State& from, float decay, const Rows& u, const Strand& k) {
#pragma unroll
    for (int row = 0; row < team_rows; ++row) {
#pragma unroll
      for (int i = 0; i < terms / 2; ++i) {
        to[row][i] = ptx::fused({u.of[row], u.of[row]}, k[i], ptx::multiply(from[row][i], {decay, decay}));
      }
    }
  }

  /// Leaves this strand's share of S q, and the snapshot.
  SB_INLINE void emit(const State& state, Token& token) const {
    Strand q;
    read(q, token.vectors[1]);
    Rows sums;
#pragma unroll
    for (int row = 0; row < team_rows; ++row) sums.of[row] = strand_sum(state[row], q);
    token.sums[strand()][team()] = sums;
    if (C.snapshots && token.snapshot != nullptr) store(state, token.snapshot, p.operands.sequences.snapshots);
  }

  SB_INLINE void advance_in_turn(State& state, Token* batch, int start, int count) const {
#pragma unroll 1
    for (Token* token = batch; token != batch + count; ++token) {
      Strand k;
      read(k, token->vectors[0]);
      if (start > 0 || token != batch) round(state, state);
      update(state, state, token->decay, corrections(state, k, *token), k);
      emit(state, *token);
    }
  }

  /// For a warp that has its scheduler to itself: a token's shuffles wait behind the output of the one before.
  SB_INLINE void advance_overlapped(State& state, Token* batch, int count) const {
    Strand k;
    read(k, batch[0].vectors[0]);
    const auto take = [&](int place, bool has_previous) {
      Strand next;
      read(next, batch[lesser(place + 1, count - 1)].vectors[0]);
      State held;
      round(held, state);
      const float decay = batch[place].decay;
      const Rows u = corrections(held, k, batch[place]);
      if (has_previous) emit(state, batch[place - 1]);
      update(state, held, decay, u, k);
#pragma unroll
      for (int i = 0; i < terms / 2; ++i) k[i] = next[i];
    };
    take(0, false);
    if (count == C.batch_tokens() && !C.snapshots) {
#pragma unroll 5  // all 15 would overflow the instruction cache
      for (int place = 1; place < C.batch_tokens(); ++place) take(place, true);
    } else {
#pragma unroll 1
      for (int place = 1; place < count; ++place) take(place, true);
    }
    emit(state, batch[count - 1]);
  }

  SB_INLINE void advance(State& state, int start) const {
    const recurrent::Sequences& sequences = p.operands.sequences;
    const int count = lesser(span.length - start, C.batch_tokens());
    if constexpr (C.spread) advance_overlapped(state, batch_at(start), count);
    if constexpr (!C.spread) advance_in_turn(state, batch_at(start), start, count);
    if (start + count == span.length && sequences.update_state) store(state, own_slot(), sequences.state);
  }

  SB_INLINE void finish(int start) const {
    if (!has_values(start)) return;
    const Token& token = batch_at(start)[value_place()];
    u16* out = value_rows(p.operands.out, start);
#pragma unroll
    for (int i = 0; i < C.passes(); ++i) {
      Rows sums[strands];
#pragma unroll
      for (int j = 0; j < strands; ++j) sums[j] = token.sums[j][value_team(i)];
#pragma unroll
      for (int row = 0; row < team_rows; ++row) {
        Element::of([&](int) { return join_strands([&](int j) { return sums[j].of[row]; }); }).store(out++);
      }
    }
  }

  [[nodiscard]] SB_INLINE u8* own_slot() const {
    return recurrent::at(p.operands.sequences.state, span.slot, 0, 0, size_of(C.state));
  }

  /// Calls `visit(row, piece, address)` for this thread's part of a slot that has the strides of `view`.
  template <class Visit>
  SB_INLINE void for_own_pieces(u8* slot, const View4& view, Visit visit) const {
    u8* address = slot +
                  (head * view.stride[1] + (first_row + team() * team_rows) * view.stride[2]) * size_of(C.state) +
                  i64{strand()} * piece_bytes;
#pragma unroll
    for (int row = 0; row < team_rows; ++row, address += view.stride[2] * size_of(C.state)) {
#pragma unroll
      for (int i = 0; i < pieces; ++i) visit(row, i, address + i * line_bytes);
    }
  }

  SB_INLINE void load(RawState& raw) const {
    if (!span.has_state) return;
    for_own_pieces(own_slot(), p.operands.sequences.state,
                   [&](int row, int i, const u8* from) { ptx::load_streaming(from, raw[row][i].words); });
  }

  static SB_INLINE void widen_rows(State& state, const RawState& raw) {
#pragma unroll
    for (int row = 0; row < team_rows; ++row) widen(state[row], raw[row]);
  }

  SB_INLINE void store(const State& state, u8* slot, const View4& view) const {
    for_own_pieces(slot, view, [&](int row, int i, u8* to) {
      const Pair* pairs = state[row] + i * piece / 2;
      ptx::store_streaming(to,
                           StatePiece::of([&](int j) { return j % 2 == 0 ? pairs[j / 2].x : pairs[j / 2].y; }).words);
    });
  }

  /// One warp asks L2 for the rows of the state, and for the first tokens.
  SB_INLINE void prefetch() const {
    const Operands& o = p.operands;
    const int lane = core::lane_index();
    if (span.padding() || span.length == 0) return;
    if (span.has_state) {
#pragma unroll
      for (int row = 0; row < C.rows(); row += core::warp_threads / pieces) {
        const u8* from =
            recurrent::at(o.sequences.state, span.slot, head, first_row + row + lane / pieces, size_of(C.state));
        ptx::prefetch_to_l2(from + lane % pieces * line_bytes);
      }
    }
    const int token = span.first + lesser(lane / 4, span.length - 1);
    const u32 key_head = p.ratio.quotient(static_cast<int>(head));
    const i64 line = lane % (C.key_dim / 64) * line_bytes;
    ptx::prefetch_to_l2(recurrent::at(o.k, span.batch, token, key_head, 2) + line);
    ptx::prefetch_to_l2(recurrent::at(o.q, span.batch, token, key_head, 2) + line);
    ptx::prefetch_to_l2(recurrent::at(o.v, span.batch, token, head, 2) + i64{2} * first_row);
  }

  /// One warpgroup takes all three steps. Other blocks on the SM hide its loads.
  SB_INLINE void run_alone() const {
    RawBatch batch;
    RawState raw;
    State state;
    load(batch, 0);
    load(raw);
    prepare(batch, 0);
    sync();
    widen_rows(state, raw);
    for (int start = 0;; start += C.batch_tokens()) {
      const int next = start + C.batch_tokens();
      advance(state, start);
      RawBatch following;
      load(following, next);
      sync();
      finish(start);
      if (next >= span.length) return;
      prepare(following, next);
      sync();
    }
  }

  SB_INLINE void carry_state() const {
    RawState raw;
    State state;
    load(raw);
    sync();
    widen_rows(state, raw);
    for (int start = 0; start < span.length; start += C.batch_tokens()) {
      advance(state, start);
      sync();
    }
  }

  /// While the state moves through one batch, finishes the one before it, prepares the next, and loads a fourth.
  SB_INLINE void serve_tokens() const {
    constexpr int size = C.batch_tokens();
    RawBatch batch;
    load(batch, 0);
    for (int start = 0;; start += size) {
      if (start >= 2 * size) finish(start - 2 * size);
      if (start - size >= span.length) return;
      prepare(batch, start);
      load(batch, start + size);
      sync();
    }
  }

  SB_INLINE void write_zeros() const {
#pragma unroll 1
    for (int start = 0; start < span.length; start += C.batch_tokens()) {
      if (!has_values(start)) continue;
#pragma unroll
      for (int i = 0; i < C.passes() * team_rows; ++i) value_rows(p.operands.out, start)[i] = 0;
    }
  }
};

template <DecodeConfig C>
__global__ void __launch_bounds__(C.threads(), C.blocks_per_sm()) decode(const __grid_constant__ DecodeParams p) {
  const recurrent::Sequences& sequences = p.operands.sequences;
  const int warp = core::warp_index();
  const auto body_of = [&](u32 item) -> Decode<C> {
    const auto [rank, head, slice] = p.items.at(item);
    const int index =
        C.spread && p.spans == Spans::long_ones ? recurrent::find_long_span(sequences, rank, p.long_tokens) : rank;
    return {p, index < 0 ? recurrent::Span() : sequences.span(index), static_cast<u32>(head),
            static_cast<u32>(slice * C.rows()), warp % core::warpgroup_warps};
  };
  // A block's loads come in a burst, and it computes in between. To keep DRAM busy meanwhile, each block prefetches for
  // a later one. The first ones do so for themselves while the prior kernel drains. That may still be writing the
  // indices, but a wrong one only wastes the prefetch, and they are read again after the wait.
  if (!C.spread && warp == 2 && blockIdx.x < p.resident) body_of(blockIdx.x).prefetch();
  core::follow_prior_grid();
  for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
    const Decode<C> body = body_of(item);
    if (!C.spread && warp == 1 && item + p.lead < p.items.count) body_of(item + p.lead).prefetch();
    if (body.span.length == 0 || (p.spans == Spans::short_ones && body.span.length >= p.long_tokens)) continue;
    if (body.span.padding()) {
      if (warp < core::warpgroup_warps) body.write_zeros();
    } else if constexpr (C.spread) {
      warp < core::warpgroup_warps ? body.carry_state() : body.serve_tokens();
    } else {
      body.run_alone();
    }
  }
}

}  // namespace samebits::ops::gdn
