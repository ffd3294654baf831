// The half of a prefill that needs no state, and so spreads over every chunk of every sequence at once.
//
// Within a chunk the corrections U satisfy (I + L) U = diag(beta) R, where Lij = beta_i · exp(Gi − Gj) · ki·kj for j <
// i. One warp inverts I + L for one value head (the UT transform), and writes a `Record`. It works down the triangle in
// blocks of 16 × 16, all in registers, so it waits for no other warp. The tensor cores get q and k as they are, and the
// norms go into FP32 factors.
#pragma once

#include "device/ptx/approximate.cuh"
#include "device/ptx/mma.cuh"
#include "ops/gdn/common/fragments.cuh"
#include "ops/gdn/common/gates.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::gdn {

using BlockSums = float[8];

/// The inverse's entries are at most about 1, so it is worked out in the 16-bit type that has more digits.
struct HalfBlock : Fragments<DType::f16, 1> {
  static SB_INLINE HalfBlock of(const BlockSums& sums) {
    return {Fragments::of([&](int i) { return sums[i]; })};
  }

  [[nodiscard]] SB_INLINE HalfBlock transposed() const {
    HalfBlock result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.words[0][i] = ptx::movmatrix_trans(words[0][i / 2 + i % 2 * 2]);
    return result;
  }

  /// sums += this · otherᵀ
  SB_INLINE void add_product(BlockSums& sums, const HalfBlock& other) const {
    ptx::mma<DType::f16>(sums, words[0], other.words[0]);
  }
};

/// x = (I − n)⁻¹, for a strictly lower block n. If X inverts the diagonal blocks of one size, then X + X (n X) inverts
/// those of twice that size, where n X is cut down to the blocks that join each pair. Unlike a series in powers of n,
/// this meets no number much larger than the result.
SB_INLINE void invert(BlockSums& x, const BlockSums& n) {
  // The highest bit of this is the size of the blocks that an entry joins.
  const auto apart = [](int i) { return row_of(0, i) ^ column_of(i); };
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = apart(i) == 0 ? 1 : apart(i) == 1 ? n[i] : 0;
  const HalfBlock rounded_n = HalfBlock::of(n);
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    const HalfBlock rounded_x = HalfBlock::of(x);
    BlockSums product = {};
    rounded_x.transposed().add_product(product, rounded_n);
    HalfBlock joints = HalfBlock::of(product);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((apart(2 * i) & -size) != size) joints.words[0][i] = 0;
    }
    rounded_x.add_product(x, joints);
  }
}

template <Team C, class Params>
struct Solve {
  static_assert(core::fits_shared_memory<C.shared().bytes, least_shared_bytes>());

  const Params& p;
  u32 shared;  // the team's
  u32 own;     // the warp's factors
  recurrent::TokenTile chunk;
  u8* record;

  [[nodiscard]] SB_INLINE u32 queries() const { return shared; }
  [[nodiscard]] SB_INLINE u32 keys() const { return shared + C.key_tile().bytes(); }
  [[nodiscard]] SB_INLINE Factors decays() const { return {own}; }  // G / ln 2
  [[nodiscard]] SB_INLINE Factors betas() const { return {own + Record::factor_bytes}; }
  [[nodiscard]] SB_INLINE Factors key_norms() const { return {own + 2 * Record::factor_bytes}; }
  [[nodiscard]] SB_INLINE Factors query_norms() const { return {own + 3 * Record::factor_bytes}; }

  /// A lane has two tokens. Those past the sequence's end neither decay the state nor write to it.
  SB_INLINE void sum_gates(int head) const {
    const int first = 2 * core::lane_index();
    RawGates raw[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = chunk.span.first + chunk.start + lesser(first + i, chunk.length - 1);
      raw[i] = RawGates::load(p.operands, chunk.span.batch, token, head);
    }
    float logs[2];
    float beta[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Gates gates = raw[i].finish(p.operands);
      logs[i] = first + i < chunk.length ? chunk_log2_decay(gates.log_decay) : 0;
      beta[i] = first + i < chunk.length ? gates.beta : 0;
    }
    float sum = logs[0] + logs[1];
#pragma unroll
    for (int distance = 1; distance < core::warp_threads; distance *= 2) {
      const float earlier = __shfl_up_sync(core::all_lanes, sum, distance);
      if (core::lane_index() >= distance) sum += earlier;
    }
    const float before = __shfl_up_sync(core::all_lanes, sum, 1);
    ptx::store_f32x2(decays().of(first), (first > 0 ? before : 0) + logs[0], sum);
    ptx::store_f32x2(betas().of(first), beta[0], beta[1]);
  }

  /// Takes the norms from the diagonal of x xᵀ. A zero vector gets 0, lest a large factor overflow FP16 first.
  SB_INLINE void write_norms(Factors norms, int block, const BlockSums& products, float scale) const {
    const int lane = core::lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = 6 * half;
      const float squares = lane / 4 % 2 == 0 ? products[pair] : products[pair + 1];
      const int row = row_of(block, 2 * half);
      const float factor = (p.operands.l2norm ? rsqrtf(squares + norm_epsilon) : 1.0F) * scale;
      if (lane / 8 == lane % 4) ptx::store_f32(norms.of(row), row < chunk.length && squares != 0 ? factor : 0);
    }
  }

  /// One row of blocks of K Kᵀ and Q Kᵀ, up to the diagonal, and its tokens' norms.
  template <int Row>
  SB_INLINE void find_products(BlockSums (&key_key)[Row + 1], BlockSums (&query_key)[Row + 1]) const {
    constexpr core::TileShape shape = C.key_tile();
    constexpr int block_bytes = 16 * shape.panel_row_bytes();
    const int lane = core::lane_index();
    BlockSums query_query = {};
#pragma unroll 2
    for (int step = 0; step < C.key_steps; ++step) {
      const u32 offset = core::offset_in<shape>(lane % 16, 32 * step + lane / 16 * 16);
      u32 q[4];
      u32 k[Row + 1][4];
      ptx::ldmatrix(queries() + offset + Row * block_bytes, q);
#pragma unroll
      for (int i = Row; i >= 0; --i) ptx::ldmatrix(keys() + offset + i * block_bytes, k[i]);
      ptx::mma<C.input>(query_query, q, q);
#pragma unroll
      for (int i = Row; i >= 0; --i) {
        ptx::mma<C.input>(key_key[i], k[Row], k[i]);
        ptx::mma<C.input>(query_key[i], q, k[i]);
      }
    }
    write_norms(key_norms(), Row, key_key[Row], 1);
    write_norms(query_norms(), Row, query_query, p.operands.scale);
    __syncwarp();
  }

  /// Each word of the warp's is a whole line of the record.
  template <class Value>
  SB_INLINE void store(int matrix, int row, int column, Value value) const {
    const auto block = Fragments<C.input, 1>::of(value);
    u32* to = reinterpret_cast<u32*>(record + Record::packed_offset(row, column) + matrix) + core::lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) to[(i % 2 * Record::row_pitch + i / 2 * Record::quarter_bytes) / 4] = block.words[0][i];
  }

  /// Writes one row of blocks of the scores, and turns that of K Kᵀ into −L. Rows past the sequence's end belong to
  /// another and may hold anything, so they are dropped with a select, as is the upper triangle.
  template <int Row>
  SB_INLINE void apply_gates(BlockSums (&key_key)[Row + 1], const BlockSums (&query_key)[Row + 1]) const {
    float own_decay[2];
    float of_key[2];
    float of_query[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(Row, 2 * half);
      own_decay[half] = ptx::load_f32(decays().of(row));
      of_key[half] = -ptx::load_f32(betas().of(row)) * ptx::load_f32(key_norms().of(row));
      of_query[half] = ptx::load_f32(query_norms().of(row));
    }
#pragma unroll
    for (int column = 0; column <= Row; ++column) {
      const ColumnFactors<1> earlier_decay(decays(), column);
      const ColumnFactors<1> norm(key_norms(), column);
      store(Record::scores, Row, column, [&](int i) {
        const int half = i / 2 % 2;
        const int below = column < Row ? 1 : row_of(0, i) - column_of(i);
        const bool real = row_of(Row, i) < chunk.length;
        const float factor = ptx::exp2(own_decay[half] - earlier_decay[i]) * norm[i];
        key_key[column][i] = real && below > 0 ? key_key[column][i] * of_key[half] * factor : 0;
        return real && below >= 0 ? query_key[column][i] * of_query[half] * factor : 0;
      });
    }
  }

  /// Block substitution: X[r][c] = X[r][r] · Σ (−L[r][m]) X[m][c]. `inverse` holds each block of X transposed.
  template <int Row = 0>
  SB_INLINE void solve_rows(HalfBlock (&inverse)[chunk_steps][chunk_steps]) const {
    BlockSums system[Row + 1] = {};
    BlockSums query_key[Row + 1] = {};
    find_products<Row>(system, query_key);
    apply_gates<Row>(system, query_key);

    const auto keep = [&](int column, const BlockSums& x) {
      const ColumnFactors<1> beta(betas(), column);
      store(Record::solver, Row, column, [&](int i) { return x[i] * beta[i]; });
      inverse[Row][column] = HalfBlock::of(x).transposed();
    };
    BlockSums diagonal;
    invert(diagonal, system[Row]);
    keep(Row, diagonal);
#pragma unroll
    for (int column = 0; column < Row; ++column) {
      BlockSums transposed_sum = {};
#pragma unroll
      for (int m = column; m < Row; ++m) inverse[m][column].add_product(transposed_sum, HalfBlock::of(system[m]));
      BlockSums x = {};
      HalfBlock::of(diagonal).add_product(x, HalfBlock::of(transposed_sum));
      keep(column, x);
    }
    if constexpr (Row + 1 < chunk_steps) solve_rows<Row + 1>(inverse);
  }

  SB_INLINE void write_factors() const {
    const float whole = ptx::load_f32(decays().of(chunk_tokens - 1));
    const auto write = [&](int part, int place, float value) {
      *reinterpret_cast<float*>(record + Record::packed_factors + part + place) = value;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = 4 * (half * core::warp_threads + core::lane_index());
      const float decay = ptx::load_f32(decays().address + place);
      const float key_norm = ptx::load_f32(key_norms().address + place);
      write(Record::key_factors, place, ptx::exp2(decay) * key_norm);
      write(Record::query_factors, place, ptx::exp2(decay) * ptx::load_f32(query_norms().address + place));
      write(Record::carry_factors, place, ptx::exp2(whole - decay) * key_norm);
    }
    const int place = 4 * core::lane_index();
    if (Record::decay + place < Record::progress || !p.overlapped) write(Record::decay, place, ptx::exp2(whole));
  }
};

}  // namespace samebits::ops::gdn
