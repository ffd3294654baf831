// The first kernel of the backward pass writes a `Record` for every chunk and value head. It works as the forward
// pass's solver does, but solves (I + A diag(beta)) Y = −A. Unlike an inverse that has beta folded in, Y also gives
// the gradient of a beta that is 0.
#pragma once

#include "ops/gdn/common/backward/config.h"
#include "ops/gdn/common/solve.cuh"

namespace samebits::ops::gdn::backward {

template <Team C, class Params>
struct Solver {
  Solve<C, Params> solve;

  SB_INLINE void store(int matrix, int row, int column, const BlockSums& sums) const {
    const auto block = Fragments<C.input, 1>::of([&](int i) { return sums[i]; });
    u8* to = solve.record + matrix + 4 * core::lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quarter = (2 * row + i % 2) * Record::row_pitch + (2 * column + i / 2) * Record::quarter_bytes;
      *reinterpret_cast<u32*>(to + quarter) = block.words[0][i];
    }
  }

  /// Turns one row of blocks of K Kᵀ into −A, and that of Q Kᵀ into P.
  template <int Row>
  SB_INLINE void apply_gates(BlockSums (&key_key)[Row + 1], BlockSums (&query_key)[Row + 1]) const {
    struct {
      float decay;
      float key_norm;
      float query_norm;
    } rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto own = [&](Factors factors) { return ptx::load_f32(factors.of(row_of(Row, 2 * half))); };
      rows[half] = {own(solve.decays()), own(solve.key_norms()), own(solve.query_norms())};
    }
#pragma unroll
    for (int column = 0; column <= Row; ++column) {
      const ColumnFactors<1> earlier_decay(solve.decays(), column);
      const ColumnFactors<1> norm(solve.key_norms(), column);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 2 % 2;
        const int below = column < Row ? 1 : row_of(0, i) - column_of(i);
        const bool real = row_of(Row, i) < solve.chunk.length;
        const float factor = ptx::exp2(rows[half].decay - earlier_decay[i]) * norm[i];
        key_key[column][i] = real && below > 0 ? key_key[column][i] * -rows[half].key_norm * factor : 0;
        query_key[column][i] = real && below >= 0 ? query_key[column][i] * rows[half].query_norm * factor : 0;
      }
    }
  }

  /// Block substitution, as in the forward pass. `solution` holds each block of Y transposed.
  template <int Row = 0>
  SB_INLINE void solve_rows(HalfBlock (&solution)[chunk_steps][chunk_steps]) const {
    BlockSums right[Row + 1] = {};
    BlockSums scores[Row + 1] = {};
    solve.template find_products<Row>(right, scores);
    apply_gates<Row>(right, scores);

    HalfBlock system[Row + 1];   // −A diag(beta)
    HalfBlock stepped[Row + 1];  // P diag(beta)
    BlockSums inverse;           // of the diagonal block
#pragma unroll
    for (int column = 0; column <= Row; ++column) {
      const ColumnFactors<1> beta(solve.betas(), column);
      BlockSums block;
#pragma unroll
      for (int i = 0; i < 8; ++i) block[i] = right[column][i] * beta[i];
      system[column] = HalfBlock::of(block);
      stepped[column] = {HalfBlock::Fragments::of([&](int i) { return scores[column][i] * beta[i]; })};
      if (column == Row) invert(inverse, block);
    }
#pragma unroll
    for (int column = 0; column <= Row; ++column) {
#pragma unroll
      for (int m = column; m < Row; ++m) system[m].add_product(right[column], solution[m][column]);
      BlockSums y = {};
      HalfBlock::of(inverse).add_product(y, HalfBlock::of(right[column]).transposed());
      store(Record::solver, Row, column, y);
      solution[Row][column] = HalfBlock::of(y).transposed();
#pragma unroll
      for (int m = column; m <= Row; ++m) stepped[m].add_product(scores[column], solution[m][column]);
      store(Record::scores, Row, column, scores[column]);
    }
#pragma unroll
    for (int column = Row + 1; column < chunk_steps; ++column) {
      store(Record::solver, Row, column, {});
      store(Record::scores, Row, column, {});
    }
    if constexpr (Row + 1 < chunk_steps) solve_rows<Row + 1>(solution);
  }

  SB_INLINE void write_factors() const {
    const float whole = ptx::load_f32(solve.decays().of(chunk_tokens - 1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = 4 * (half * core::warp_threads + core::lane_index());
      const auto write = [&](int part, float value) {
        return *reinterpret_cast<float*>(solve.record + part + place) = value;
      };
      const auto copy = [&](int part, Factors factors) { return write(part, ptx::load_f32(factors.address + place)); };
      copy(Record::betas, solve.betas());
      const float decay = copy(Record::decays, solve.decays());
      const float key_norm = copy(Record::key_norms, solve.key_norms());
      write(Record::key_factors, ptx::exp2(decay) * key_norm);
      write(Record::query_factors, ptx::exp2(decay) * copy(Record::query_norms, solve.query_norms()));
      write(Record::carry_factors, ptx::exp2(whole - decay) * key_norm);
      write(Record::decay, ptx::exp2(whole));
    }
  }
};

}  // namespace samebits::ops::gdn::backward
