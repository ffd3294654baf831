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
#include "ops/gdn/sm90/backward/gate_terms.cuh"
#include "ops/gdn/sm90/backward/item.cuh"

namespace samebits::ops::gdn::sm90::backward {

/// One warpgroup's work on one item.
template <ChunksConfig C, bool Keys>
class ChunkGradient {
 public:
  using Item = ChunkItem<C>;

  SB_INLINE ChunkGradient(const Item& item, int warp) : item_(item), warp_(warp) {}

  SB_INLINE void run(Item::Stages& stages, Item::Vectors& vectors) {
    vectors.wait_until_full();
    if (item_.chunk.length < chunk_tokens) {
      clear_tail<consumer_threads>(Item::queries().address, 2 * C.key_tile().bytes(), item_.chunk.length,
                                   among_consumers);
    }
    item_.for_each_head([&](int head) {
      Head sums = {};
#pragma unroll 1
      for (int slice = 0;; ++slice) {
        stages.wait_until_full();
        take_slice(sums, {stages.address()}, head, slice);
        if (slice + 1 == item_.p.slices()) break;
        release(stages);
      }
      finish_head(sums, {stages.address()}, head);
      release(stages);
    });
    store();
    ptx::fence_async_proxy();
    release(vectors);
  }

 private:
  static_assert(core::fits_shared_memory<C.shared().bytes>());

  using Stage = Item::Stage;
  using Piece = Item::Piece;
  using Square = Item::ValueTile;
  using Sums = float[chunk_tokens / 2];

  static constexpr int consumer_threads = 2 * core::warpgroup_threads;
  static constexpr int among_consumers = 1;  // a named barrier

  /// Sums over a value head's slices. Arrays of 2 are for the thread's two rows.
  struct Head {
    Sums pairs;       // the reader times Eᵀ
    float reads[2];   // q · (dO S), or k · (X S)
    float writes[2];  // k · (E H)
    float carried;    // Σ S ∘ H
  };

  struct Row {
    float decay;    // G / ln 2
    float unscale;  // takes the slab's X back to X
    float reader;   // 1 for dO, and −beta for X
    float reading;
    float writing;
  };

  static SB_INLINE Item::KeyTile own() { return Keys ? Item::keys() : Item::queries(); }
  static SB_INLINE Square transposed(bool of_keys) {
    return {ptx::shared_base() + C.shared().transposed + (of_keys ? Record::matrix_bytes : 0)};
  }
  static SB_INLINE void meet() { ptx::named_barrier_sync(among_consumers, consumer_threads); }

  static SB_INLINE void release(auto& ring) {
    ptx::mbarrier_arrive(ring.empty_barrier());
    ring.advance();
  }

  /// Issues sums (+)= a · bᵀ, or a · b if `Transposed`, and leaves the group open.
  template <bool Transposed, int Steps = chunk_steps, int Count>
  static SB_INLINE void start(float (&sums)[Count], auto a, auto b, bool accumulate) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      ptx::wgmma<C.input, C.input, Transposed>(sums, a.k_major(step), Transposed ? b.mn_major(step) : b.k_major(step),
                                               accumulate || step > 0);
    }
  }

  /// The warp's q or k from step `first` on, indexed like sums.
  template <int Steps>
  [[nodiscard]] SB_INLINE Fragments<C.input, Steps> own_part(int first) const {
    Fragments<C.input, Steps> part;
#pragma unroll
    for (int step = 0; step < Steps; ++step)
      ptx::ldmatrix(own().address + part_of(warp_, first + step), part.words[step]);
    return part;
  }

  [[nodiscard]] SB_INLINE Row row(Stage stage, int half) const {
    const int token = row_of(warp_, 2 * half);
    const float decay = stage.factor(Record::decays, token);
    const float beta = stage.factor(Record::betas, token);
    const float unscale = ptx::reciprocal(ValueFactor{bits_of(item_.p.scale * beta)}.significand());
    const float reader = Keys ? -beta * unscale : 1;
    return {decay, unscale, reader, reader * ptx::exp2(decay),
            beta * ptx::exp2(stage.factor(Record::decays, chunk_tokens - 1) - decay)};
  }

  /// Adds factors · values · state to the gradient. On the way, `dots` takes each row's product with q or k.
  SB_INLINE void add_state_term(Square values, Item::KeyTile state, const float (&factors)[2], float (&dots)[2]) {
#pragma unroll
    for (int panel = 0; panel < C.key_tile().panels(); ++panel) {
      Sums term;
      ptx::wgmma_fence();
      start<true>(term, values, Square{state.address + panel * square.bytes()}, false);
      ptx::wgmma_commit();
      const auto vectors = own_part<chunk_steps>(panel * chunk_steps);
      wait<0>(term);
#pragma unroll
      for (int i = 0; i < chunk_tokens / 2; ++i) {
        float& total = total_[panel * chunk_tokens / 2 + i];
        total = __fmaf_rn(factors[i / 2 % 2], term[i], total);
        dots[i / 2 % 2] = __fmaf_rn(vectors[i], term[i], dots[i / 2 % 2]);
      }
    }
  }

  static SB_INLINE Piece load_piece(u32 address) {
    Piece piece;
    ptx::load_u32x4(address, piece.words);
    return piece;
  }

  /// The warpgroup of dQ has one product less, and makes up for it with dv and Σ S ∘ H.
  SB_INLINE void take_slice(Head& sums, Stage stage, int head, int slice) {
    const Square reader = Keys ? stage.d_corrections() : stage.d_out();
    ptx::fence_operands(sums.pairs);
    ptx::wgmma_fence();
    start<false>(sums.pairs, reader, stage.errors(), true);
    ptx::wgmma_commit();
    const Row rows[] = {row(stage, 0), row(stage, 1)};
    add_state_term(reader, stage.state(), {rows[0].reading, rows[1].reading}, sums.reads);
    ptx::fence_operands(sums.pairs);
    if constexpr (Keys) {
      add_state_term(stage.errors(), stage.d_state(), {rows[0].writing, rows[1].writing}, sums.writes);
    } else {
      item_.template store_rows<C.value_tile()>(
          item_.p.dv, head, slice * slice_rows, warp_, [&](int token, u32 offset) {
            const float power = ValueFactor{bits_of(item_.p.scale * stage.factor(Record::betas, token))}.power();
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
  }

  /// Turns the pairs into F, and writes Fᵀ and the gates' terms to shared memory. It returns F with the keys' norms.
  /// Rows of dO past the sequence's end may hold anything, so they are dropped with a select.
  SB_INLINE Fragments<C.input> weigh_pairs(const Head& sums, const Sums& dots, Stage stage) {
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
        const int below = row_of(warp_, i) - column_of(8 * step + i);
        const float pair = sums.pairs[8 * step + i];
        const bool counts = below >= (Keys ? 1 : 0) && row_of(warp_, i) < item_.chunk.length;
        f[i] = counts ? pair * rows[half].reader * beta[i] * ptx::exp2(rows[half].decay - decay[i]) : 0;
        const float term = below > 0 ? f[i] * key_norm[i] * norms_[half] * dots[8 * step + i] : 0;
        row_sums[half] += term;
        columns[4 * step + i / 4 * 2 + i % 2] += term;
        if (below == 0) diagonal[half] = pair;
      }
      const auto across = Fragments<C.input, 1>::of([&](int i) { return f[i] * norms_[i / 2 % 2]; });
      ptx::stmatrix_trans(transposed(Keys).address + transposed_part(warp_, step), across.words[0]);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        weights.words[step][i / 2] = ptx::pack_pair<C.input>(f[i] * key_norm[i], f[i + 1] * key_norm[i + 1]);
      }
    }
    store_column_sums(
        terms + GateTerms::columns + ((Keys ? core::warpgroup_warps : 0) + warp_) * GateTerms::vector_bytes, columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = row_of(warp_, 2 * half);
      const auto put = [&](int part, float value) {
        const float sum = sum_lanes<4>(value);
        if (core::lane_index() % 4 == 0) ptx::store_f32(terms + part + 4 * token, token < item_.chunk.length ? sum : 0);
      };
      put(GateTerms::reads + (Keys ? GateTerms::vector_bytes : 0),
          row_sums[half] + sums.reads[half] * rows[half].reading * norms_[half]);
      if constexpr (Keys) {
        put(GateTerms::writes, sums.writes[half] * rows[half].writing * norms_[half]);
        put(GateTerms::beta, diagonal[half] * rows[half].unscale);
      }
    }
    if constexpr (!Keys) {
      const float carried = sum_lanes<32>(sums.carried) * ptx::exp2(stage.factor(Record::decays, chunk_tokens - 1));
      if (core::lane_index() == 0) ptx::store_f32(terms + GateTerms::carried + 4 * warp_, carried);
    }
    return weights;
  }

  SB_INLINE void finish_head(const Head& sums, Stage stage, int head) {
    Sums dots;
    ptx::wgmma_fence();
    start<false, C.key_steps>(dots, own(), Item::keys(), false);
    ptx::wgmma_commit();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      norms_[half] = stage.factor(Keys ? Record::key_norms : Record::query_norms, row_of(warp_, 2 * half));
    }
    meet();  // the last head's matrices and terms have been read
    wait<0>(dots);
    Fragments<C.input> weights = weigh_pairs(sums, dots, stage);
    ptx::fence_async_proxy();
    meet();
    weights.template start<true>(total_, [](int step) { return Item::keys().mn_major(step); }, true);
    if constexpr (Keys) {
      start<true>(total_, transposed(false), Item::queries(), true);
      start<true>(total_, transposed(true), Item::keys(), true);
    }
    ptx::wgmma_commit();
    wait<0>(total_);
    if (Keys || warp_ != 0) return;
    add_gate_terms(ptx::shared_base() + C.shared().terms, [&](int token, Gates d) {
      item_.store_gates(head, token, {item_.p.scale * d.log_decay, item_.p.scale * d.beta});
    });
  }

  /// Takes the gradient through the L2 norm. It leaves by way of the warp's rows of q or k, to be stored in whole
  /// lines.
  SB_INLINE void store() {
    const Params& p = item_.p;
    float along[2] = {};
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      const auto x = own_part<1>(step);
#pragma unroll
      for (int i = 0; i < 8; ++i) along[i / 2 % 2] = __fmaf_rn(x[i], total_[8 * step + i], along[i / 2 % 2]);
    }
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float norm = norms_[half] == 0 ? inverse_norm(0) : norms_[half];
      factors[half] = p.operands.l2norm ? p.scale * norm : p.scale;
      along[half] = p.operands.l2norm ? sum_lanes<4>(along[half]) * norm * norm : 0;
    }
    meet();  // the other warps' products have read these rows
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      const auto x = own_part<1>(step);
      const auto result = Fragments<C.input, 1>::of(
          [&](int i) { return factors[i / 2 % 2] * __fmaf_rn(-along[i / 2 % 2], x[i], total_[8 * step + i]); });
      ptx::stmatrix(own().address + part_of(warp_, step), result.words[0]);
    }
    __syncwarp();
    item_.template store_rows<C.key_tile()>(
        Keys ? p.dk : p.dq, item_.key_head, 0, warp_,
        [](int /*token*/, u32 offset) { return load_piece(own().address + offset); });
  }

  const Item& item_;
  int warp_;
  float total_[8 * C.key_steps] = {};
  float norms_[2] = {};  // of the thread's two rows of q or k
};

template <ChunksConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_backward_chunks(const __grid_constant__ Params p) {
  using Item = ChunkItem<C>;
  const u32 shared = ptx::shared_base();
  typename Item::Stages stages(shared, shared + C.shared().stage_barriers);
  typename Item::Vectors vectors(shared + C.shared().vectors, shared + C.shared().vector_barriers);
  const auto set_up = [&] {
    if (threadIdx.x != 0) return;
    stages.init(2 * core::warpgroup_threads);
    vectors.init(2 * core::warpgroup_threads);
  };
  // The next item's slices load while its q and k still wait for their place.
  const auto produce = [&](int warp) {
    Item::for_each(p, [&](const Item& item) {
      if (!item.chunk.span.padding()) warp == 0 ? item.load_slices(stages) : item.load_vectors(vectors);
    });
  };
  const auto take_items = [&]<bool Keys>(int warp) {
    Item::for_each(p, [&](const Item& item) {
      item.chunk.span.padding() ? item.store_zeros(Keys, warp)
                                : ChunkGradient<C, Keys>(item, warp).run(stages, vectors);
    });
  };
  const auto consume = [&](int warp) {
    warp < core::warpgroup_warps ? take_items.template operator()<false>(warp)
                                 : take_items.template operator()<true>(warp - core::warpgroup_warps);
  };
  core::run_roles<2, 2, 232>(set_up, produce, consume);
}

}  // namespace samebits::ops::gdn::sm90::backward
