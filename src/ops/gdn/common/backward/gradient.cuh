// The third kernel of the backward pass has both ends of every chunk from the sweeps, and so takes all chunks at once.
// Tokens are on the left of every product. One warpgroup sums dQ over the value heads of a key head, and one sums dK:
//
//   dQ = γ dO S + F K                                     F = D ∘ (dO Eᵀ) diag(beta)
//   dK = −beta γ X S + F' K + beta c E H + Fᵀ Q + F'ᵀ K   F' = −diag(beta) D ∘ (X Eᵀ) diag(beta), below the diagonal
//
// So their first two terms have one form, with dO or X as the *reader*. The transposed matrices go through shared
// memory. The tensor cores get q and k as they are, and the norms go into FP32 factors.
#pragma once

#include "device/ptx/approximate.cuh"
#include "ops/gdn/common/backward/gate_terms.cuh"
#include "ops/gdn/common/backward/item.cuh"

namespace samebits::ops::gdn::backward {

/// The two warpgroups wait for each other.
inline constexpr int gradient_threads = 2 * core::warpgroup_threads;
inline constexpr int gradient_barrier = 1;
SB_INLINE void meet() { ptx::named_barrier_sync(gradient_barrier, gradient_threads); }

using SquareSums = float[chunk_tokens / 2];

/// One warpgroup's gradient of one item, and all the work on it but for loads and products, which a back end adds.
template <auto C, class Item, bool Keys>
struct Gradient {
  using Stage = Item::Stage;
  using Piece = Item::Piece;

  /// Sums over a value head's slices. Arrays of 2 are for the thread's two rows.
  struct Head {
    SquareSums pairs;  // the reader times Eᵀ
    float reads[2];    // q · (dO S), or k · (X S)
    float writes[2];   // k · (E H)
    float carried;     // Σ S ∘ H
  };

  struct Row {
    float decay;    // G / ln 2
    float unscale;  // takes the slab's X back to X
    float reader;   // 1 for dO, and −beta for X
    float reading;
    float writing;
  };

  const Item& item;
  int warp;
  float total[8 * C.key_steps] = {};
  float norms[2] = {};  // of the thread's two rows of q or k

  static SB_INLINE Item::KeyTile own() { return Keys ? Item::keys() : Item::queries(); }
  static SB_INLINE Item::Square reader_of(Stage stage) { return Keys ? stage.d_corrections() : stage.d_out(); }

  /// The warp's q or k from step `first` on, indexed like sums.
  template <int Steps>
  [[nodiscard]] SB_INLINE Fragments<C.input, Steps> own_part(int first) const {
    Fragments<C.input, Steps> part;
#pragma unroll
    for (int step = 0; step < Steps; ++step)
      ptx::ldmatrix(own().address + part_of(warp, first + step), part.words[step]);
    return part;
  }

  [[nodiscard]] SB_INLINE Row row(Stage stage, int half) const {
    const int token = row_of(warp, 2 * half);
    const float decay = stage.factor(Record::decays, token);
    const float beta = stage.factor(Record::betas, token);
    const float unscale = ptx::reciprocal(ValueFactor{bits_of(item.p.scale * beta)}.significand());
    const float reader = Keys ? -beta * unscale : 1;
    return {decay, unscale, reader, reader * ptx::exp2(decay),
            beta * ptx::exp2(stage.factor(Record::decays, chunk_tokens - 1) - decay)};
  }

  /// Adds factors · term to the gradient from step `first` on. On the way, `dots` takes each row's product with
  /// `vectors`, the same part of q or k.
  template <int Steps>
  SB_INLINE void add_term(int first, const float (&term)[8 * Steps], const Fragments<C.input, Steps>& vectors,
                          const float (&factors)[2], float (&dots)[2]) {
#pragma unroll
    for (int i = 0; i < 8 * Steps; ++i) {
      float& sum = total[8 * first + i];
      sum = __fmaf_rn(factors[i / 2 % 2], term[i], sum);
      dots[i / 2 % 2] = __fmaf_rn(vectors[i], term[i], dots[i / 2 % 2]);
    }
  }

  static SB_INLINE Piece load_piece(u32 address) {
    Piece piece;
    ptx::load_u32x4(address, piece.words);
    return piece;
  }

  /// The warpgroup of dQ has one product less, and makes up for it with dv and Σ S ∘ H.
  SB_INLINE void make_up(Head& sums, Stage stage, int head, int slice) const {
    item.template store_rows<square>(item.p.dv, head, slice * slice_rows, warp, [&](int token, u32 offset) {
      const float power = ValueFactor{bits_of(item.p.scale * stage.factor(Record::betas, token))}.power();
      const Piece x = load_piece(stage.d_corrections().address + offset);
      return Piece::of([&](int i) { return x[i] * power; });
    });
#pragma unroll
    for (int pass = 0; pass < C.key_steps; ++pass) {
      const u32 byte = 16 * (pass * core::warpgroup_threads + threadIdx.x % core::warpgroup_threads);
      const Piece s = load_piece(stage.state().address + byte);
      const Piece h = load_piece(stage.d_state().address + byte);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.carried = __fmaf_rn(s[i], h[i], sums.carried);
    }
  }

  SB_INLINE void read_norms(Stage stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      norms[half] = stage.factor(Keys ? Record::key_norms : Record::query_norms, row_of(warp, 2 * half));
    }
  }

  /// Turns the pairs into F, and writes Fᵀ and the gates' terms to shared memory. It returns F with the keys' norms.
  /// Rows of dO past the sequence's end may hold anything, so they are dropped with a select.
  SB_INLINE Fragments<C.input> weigh_pairs(const Head& sums, const SquareSums& dots, Stage stage) {
    const u32 terms = ptx::shared_base() + C.shared().terms;
    const Row rows[] = {row(stage, 0), row(stage, 1)};
    Fragments<C.input> weights;
    float row_sums[2] = {};
    float diagonal[2] = {};
    float columns[chunk_tokens / 4] = {};
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      const ColumnFactors<1> decay(stage.factors(Record::decays), step);
      const ColumnFactors<1> beta(stage.factors(Record::betas), step);
      const ColumnFactors<1> key_norm(stage.factors(Record::key_norms), step);
      float f[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 2 % 2;
        const int below = row_of(warp, i) - column_of(8 * step + i);
        const float pair = sums.pairs[8 * step + i];
        const bool counts = below >= (Keys ? 1 : 0) && row_of(warp, i) < item.chunk.length;
        f[i] = counts ? pair * rows[half].reader * beta[i] * ptx::exp2(rows[half].decay - decay[i]) : 0;
        const float term = below > 0 ? f[i] * key_norm[i] * norms[half] * dots[8 * step + i] : 0;
        row_sums[half] += term;
        columns[4 * step + i / 4 * 2 + i % 2] += term;
        if (below == 0) diagonal[half] = pair;
      }
      const auto across = Fragments<C.input, 1>::of([&](int i) { return f[i] * norms[i / 2 % 2]; });
      ptx::stmatrix_trans(Item::transposed(Keys).address + transposed_part(warp, step), across.words[0]);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        weights.words[step][i / 2] = ptx::pack_pair<C.input>(f[i] * key_norm[i], f[i + 1] * key_norm[i + 1]);
      }
    }
    store_column_sums(
        terms + GateTerms::columns + ((Keys ? core::warpgroup_warps : 0) + warp) * GateTerms::vector_bytes, columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = row_of(warp, 2 * half);
      const auto put = [&](int part, float value) {
        const float sum = sum_lanes<4>(value);
        if (core::lane_index() % 4 == 0) ptx::store_f32(terms + part + 4 * token, token < item.chunk.length ? sum : 0);
      };
      put(GateTerms::reads + (Keys ? GateTerms::vector_bytes : 0),
          row_sums[half] + sums.reads[half] * rows[half].reading * norms[half]);
      if constexpr (Keys) {
        put(GateTerms::writes, sums.writes[half] * rows[half].writing * norms[half]);
        put(GateTerms::beta, diagonal[half] * rows[half].unscale);
      }
    }
    if constexpr (!Keys) {
      const float carried = sum_lanes<32>(sums.carried) * ptx::exp2(stage.factor(Record::decays, chunk_tokens - 1));
      if (core::lane_index() == 0) ptx::store_f32(terms + GateTerms::carried + 4 * warp, carried);
    }
    return weights;
  }

  /// One warp adds up the terms that all have written.
  SB_INLINE void store_gates(int head) const {
    if (Keys || warp != 0) return;
    add_gate_terms(ptx::shared_base() + C.shared().terms, [&](int token, Gates d) {
      item.store_gates(head, token, {item.p.scale * d.log_decay, item.p.scale * d.beta});
    });
  }

  /// Takes the gradient through the L2 norm. It leaves by way of the warp's rows of q or k, to be stored in whole
  /// lines.
  SB_INLINE void store() {
    const auto& p = item.p;
    float along[2] = {};
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      const auto x = own_part<1>(step);
#pragma unroll
      for (int i = 0; i < 8; ++i) along[i / 2 % 2] = __fmaf_rn(x[i], total[8 * step + i], along[i / 2 % 2]);
    }
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float norm = norms[half] == 0 ? inverse_norm(0) : norms[half];
      factors[half] = p.operands.l2norm ? p.scale * norm : p.scale;
      along[half] = p.operands.l2norm ? sum_lanes<4>(along[half]) * norm * norm : 0;
    }
    meet();  // the other warps' products have read these rows
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      const auto x = own_part<1>(step);
      const auto result = Fragments<C.input, 1>::of(
          [&](int i) { return factors[i / 2 % 2] * __fmaf_rn(-along[i / 2 % 2], x[i], total[8 * step + i]); });
      ptx::stmatrix(own().address + part_of(warp, step), result.words[0]);
    }
    __syncwarp();
    item.template store_rows<C.key_tile()>(Keys ? p.dk : p.dq, item.key_head, 0, warp, [](int /*token*/, u32 offset) {
      return load_piece(own().address + offset);
    });
  }
};

}  // namespace samebits::ops::gdn::backward
