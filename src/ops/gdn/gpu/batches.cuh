// The part of `gdn_decode` that needs no state: a batch of tokens on its way into shared memory, and out again.
#pragma once

#include "device/core/roles.cuh"
#include "device/ptx/f32x2.cuh"
#include "ops/gdn/common/gates.cuh"
#include "ops/gdn/gpu/config.h"

namespace samebits::ops::gdn {

/// A lane's terms of a sum over K.
template <int Terms>
struct Strand {
  ptx::Pair pairs[Terms / 2];

  template <DType Type, int Piece>
  static SB_INLINE Strand of(const recurrent::Packed<Type, Piece> (&raw)[Terms / Piece]) {
    Strand x;
#pragma unroll
    for (int i = 0; i < Terms; i += 2) x.pairs[i / 2] = {raw[i / Piece][i % Piece], raw[i / Piece][i % Piece + 1]};
    return x;
  }

  [[nodiscard]] SB_INLINE float dot(const Strand& other) const {
    ptx::Pair sum = {0, 0};
#pragma unroll
    for (int i = 0; i < Terms / 2; ++i) sum = ptx::fused(pairs[i], other.pairs[i], sum);
    return sum.x + sum.y;
  }
};

/// A vector of K in shared memory.
///
/// Registers lie in two banks, even and odd, and a wide load fills them in order. So each pair is kept crossed, and
/// comes to the other bank than the entries of the state that it meets. Paired FMAs need the pairs as they are.
template <int Terms>
class SharedVector {
 public:
  SB_INLINE void write(int strand, const Strand<Terms>& x, float factor) {
#pragma unroll
    for (int i = 0; i < Terms / 4; ++i) {
      const ptx::Pair first = ptx::multiply(x.pairs[2 * i], {factor, factor});
      const ptx::Pair second = ptx::multiply(x.pairs[2 * i + 1], {factor, factor});
      fours_[i][strand] = crossed({first.x, first.y, second.x, second.y});
    }
  }

  [[nodiscard]] SB_INLINE Strand<Terms> read(int strand) const {
    Strand<Terms> x;
#pragma unroll
    for (int i = 0; i < Terms / 4; ++i) {
      const float4 four = crossed(fours_[i][strand]);
      x.pairs[2 * i] = {four.x, four.y};
      x.pairs[2 * i + 1] = {four.z, four.w};
    }
    return x;
  }

 private:
  static SB_INLINE float4 crossed(float4 x) { return ptx::on_blackwell ? x : float4{x.y, x.x, x.w, x.z}; }

  float4 fours_[Terms / 4][strands];
};

/// One warpgroup's work on the tokens of a span, for some rows of one head. A batch is named by its first token.
template <DecodeConfig C>
struct Batches {
  static constexpr int team_rows = C.team_rows();
  static constexpr int value_rows = C.passes() * team_rows;

  using Terms = Strand<C.terms()>;
  using Piece = recurrent::Packed<C.input, C.piece()>;
  using Values = recurrent::Packed<C.input, value_rows>;

  struct alignas(lesser(4 * team_rows, 16)) Rows {
    float of[team_rows];
  };

  struct Token {
    SharedVector<C.terms()> vectors[2];  // k, then q
    Rows beta_v[C.teams];
    Rows sums[strands][C.sums_pitch() / team_rows];  // each in the order of its strand's rows
    float decay;
    float minus_beta_decay;
    u8* snapshot;
  };
  static_assert(sizeof(Token) == C.token_bytes());
  static_assert(
      core::fits_shared_memory<C.shared_bytes(C.batch_tokens()),
                               C.split == Split::narrow ? 1024 * core::default_shared_kib : least_shared_bytes>());

  /// A thread's share of a batch, as loaded: a strand of k or q in each pass, and some rows of one token's v.
  struct Raw {
    Piece vectors[C.passes()][C.pieces()];
    Values v;
    RawGates gates;
  };

  const DecodeParams& p;
  recurrent::Span span;
  u32 head;
  u32 first_row;
  int warp;  // within its warpgroup

  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x % core::warpgroup_threads); }

  static SB_INLINE Token* at(int start) {
    extern __shared__ float4 token_memory[];
    return reinterpret_cast<Token*>(token_memory) +
           (C.has_producer() ? start / C.batch_tokens() % 2 * C.buffer_places() : 0);
  }

  // In a pass, 8 lanes take a token's k and 8 its q. A warp stays whole, for its shuffles, and repeats the span's last
  // token in places past its end.
  [[nodiscard]] SB_INLINE bool has_vectors(int start) const { return start + 2 * warp < span.length; }
  static SB_INLINE int vector_place(int pass) { return pass * C.pass_tokens + thread() / (2 * strands); }
  static SB_INLINE int is_q() { return thread() / strands % 2; }

  // The gates, v and the output take one pass. They go to the threads in reverse, so that a few tokens have their gates
  // worked out in other warps than their norms. Where neighbours' rows would lie in the same banks, neighbours take
  // different tokens.
  static constexpr int value_lanes = C.teams / C.passes();
  static constexpr bool across_tokens = value_rows > 8;
  static SB_INLINE int value_place() {
    return across_tokens ? thread() % C.batch_tokens() : C.batch_tokens() - 1 - thread() / value_lanes;
  }
  static SB_INLINE int value_team(int i) {
    return (across_tokens ? thread() / C.batch_tokens() : thread() % value_lanes) * C.passes() + i;
  }
  [[nodiscard]] SB_INLINE bool has_values(int start) const { return start + value_place() < span.length; }

  [[nodiscard]] SB_INLINE u16* own_values(const View4& view, int start) const {
    u8* row = recurrent::at(view, span.batch, span.first + start + value_place(), head, 2);
    return reinterpret_cast<u16*>(row) + (first_row + value_team(0) * team_rows);
  }

  SB_INLINE void load(Raw& raw, int start) const {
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
          for (int i = 0; i < C.pieces(); ++i) {
            raw.vectors[pass][i] = read_piece(from + column_of(C.state, 0, i * C.piece()));
          }
        }
      };
      p.aligned ? read_all([](const u16* from) { return Piece::load(from); })
                : read_all([](const u16* from) { return Piece::of_codes([&](int i) { return u32{from[i]}; }); });
    }
    if (!has_values(start)) return;
    const u16* v = own_values(o.v, start);
    raw.v = p.aligned ? Values::load(v) : Values::of_codes([&](int i) { return u32{v[i]}; });
    raw.gates = RawGates::load(o, span.batch, span.first + start + value_place(), head);
  }

  SB_INLINE void prepare_vectors(const Raw& raw, int start) const {
    // Each lane finds one pass's factor, so that the slow root and division are taken only once.
    Terms x[C.passes()];
    float own = 0;
#pragma unroll
    for (int pass = 0; pass < C.passes(); ++pass) {
      x[pass] = Terms::of(raw.vectors[pass]);
      float squares = x[pass].dot(x[pass]);
#pragma unroll
      for (int apart = 1; apart < strands; apart *= 2) squares += __shfl_xor_sync(core::all_lanes, squares, apart);
      if (thread() % C.passes() >= pass) own = squares;
    }
    const float own_factor = (p.operands.l2norm ? inverse_norm(own) : 1.0F) * (is_q() != 0 ? p.operands.scale : 1.0F);
#pragma unroll
    for (int pass = 0; pass < C.passes(); ++pass) {
      const float factor = C.passes() == 1 ? own_factor : __shfl_sync(core::all_lanes, own_factor, pass, C.passes());
      at(start)[vector_place(pass)].vectors[is_q()].write(thread() % strands, x[pass], factor);
    }
  }

  /// Normalizes q and k, and works out the gates.
  SB_INLINE void prepare(const Raw& raw, int start) const {
    if (has_vectors(start)) prepare_vectors(raw, start);
    if (!has_values(start)) return;
    Token& token = at(start)[value_place()];
    const Gates gates = raw.gates.finish(p.operands);
#pragma unroll
    for (int i = 0; i < C.passes(); ++i) {
      Rows beta_v;
#pragma unroll
      for (int row = 0; row < team_rows; ++row) beta_v.of[row] = gates.beta * raw.v[i * team_rows + row];
      token.beta_v[value_team(i)] = beta_v;
    }
    if (value_team(0) != 0) return;
    token.decay = elementary::exp(gates.log_decay);
    token.minus_beta_decay = -gates.beta * token.decay;
    if constexpr (C.snapshots)
      token.snapshot = p.operands.sequences.snapshot(span.sequence, start + value_place(), size_of(C.state));
  }

  /// Joins the strands of the output, and stores it.
  SB_INLINE void finish(int start) const {
    if (!has_values(start)) return;
    const Token& token = at(start)[value_place()];
    Rows sums[C.passes()][strands];
#pragma unroll
    for (int i = 0; i < C.passes(); ++i) {
#pragma unroll
      for (int j = 0; j < strands; ++j) sums[i][j] = token.sums[j][value_team(i)];
    }
    const Values values = Values::of([&](int i) {
      return join_strands([&](int j) { return sums[i / team_rows][j].of[row_in<C>(j, i % team_rows)]; });
    });
    u16* out = own_values(p.operands.out, start);
    if (p.aligned) return values.store(out);
#pragma unroll
    for (int i = 0; i < value_rows; ++i) out[i] = static_cast<u16>(values.code(i));
  }

  SB_INLINE void write_zeros() const {
#pragma unroll 1
    for (int start = 0; start < span.length; start += C.batch_tokens()) {
      if (!has_values(start)) continue;
#pragma unroll
      for (int i = 0; i < value_rows; ++i) own_values(p.operands.out, start)[i] = 0;
    }
  }
};

}  // namespace samebits::ops::gdn
