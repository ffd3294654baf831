// The consumer for operands that are decoded to 16 bits. Each thread decodes its own elements of `b` into the registers
// that the tensor core takes as its first operand, so a warpgroup sums the transpose of 64 columns of the tile.
#pragma once

#include "ops/gemm/decode.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm90_stages.cuh"

namespace samebits::ops::gemm {

template <Config C>
class DecodingConsumer {
 public:
  static_assert(!is_16_bit(C.b) && !scales_partial_sums(C.a_blocks));

  SB_INLINE DecodingConsumer(const Params& p, u32 shared, int warp) : p_(p), shared_(shared), warp_(warp) {
    if constexpr (C.looks_up_b()) fill_table();
  }

  SB_INLINE void compute(const Tile& tile, Stages<C>& stages, float tensor_scale) {
    const int k_blocks = C.grouped ? core::uniform(tile.k_blocks) : p_.k_blocks;
    Epilogue<C> epilogue(p_, tile, warp_, warpgroup() * C.warp_columns());
    find_scales(tile);
    Sums sums = {};
    if constexpr (scales_partial_sums(C.b_blocks)) sum_with_promotion(sums, stages, k_blocks);
    if constexpr (!scales_partial_sums(C.b_blocks)) sum_in_tensor_core(sums, stages, k_blocks);
#pragma unroll
    for (int row = 0; row < C.block_m; row += C.transposed_rows()) {
      epilogue.start_rows(row + warp_ % core::warpgroup_warps * core::warp_rows);
      typename Epilogue<C>::Sums of_warp;
      transpose(sums + row / 2, of_warp);
      epilogue.finish(of_warp, tensor_scale, shared_);
    }
  }

 private:
  using Sums = float[C.block_m / 2];
  using OfA = Decoder<C.a, C.a_blocks, C.multiplied()>;
  using OfB = Decoder<C.b, C.b_blocks, C.multiplied()>;
  /// Pair i is of the thread's row i % 2, and starts at 8 (i / 2) + 2 (lane % 4) of the step's 16 values.
  using Fragment = u32[4];

  static constexpr int threads = C.consumers() * core::warpgroup_threads;
  static constexpr int step_k = 16;
  static constexpr int steps = C.block_k() / step_k;
  /// Rows of `b` that a thread decodes. The narrowest tile leaves its second unset: decoding is what bounds a block,
  /// and so twice as many SMs can share it.
  static constexpr int rows = C.warp_sums() / 32;

  [[nodiscard]] SB_INLINE int warpgroup() const { return warp_ / core::warpgroup_warps; }
  /// The thread's first column among the warpgroup's. Its second is 32 further, or else that gate's up value.
  [[nodiscard]] SB_INLINE int column() const { return warp_ % core::warpgroup_warps * 8 + core::lane_index() / 4; }
  [[nodiscard]] SB_INLINE int b_row() const { return warpgroup() * C.warp_columns() + column(); }
  [[nodiscard]] SB_INLINE u32 b_scales(const Stages<C>& stages, int row) const {
    return stages.b_scales(b_row() + row * (C.gated() ? C.block_n / 2 : 32));
  }
  /// Among the consumers.
  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x) - core::warpgroup_threads; }

  /// The tensor core's accumulator carries the whole sum. Steps go in batches, each decoded while earlier ones run.
  SB_INLINE void sum_in_tensor_core(Sums& sums, Stages<C>& stages, int k_blocks) const {
    constexpr int batch = C.knob % 16 != 0 ? lesser(C.knob % 16, steps / 2) : lesser(4, steps / 2);
    constexpr int in_flight = lesser(steps / batch / 2, 6);
    int previous = 0;
    ptx::pin(sums);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stages.advance()) {
      stages.wait_until_full();
      if constexpr (C.decodes_a()) decode_a(stages, block);
      Fragment elements[steps];
      if constexpr (C.looks_up_b()) load_words<batch>(elements, stages, 0);
      const BScales scales = load_b_scales(stages, block);
      load_b<batch>(elements, stages, 0);
#pragma unroll
      for (int first = 0; first < steps; first += batch) {
        if (first + batch < steps) load_b<batch>(elements, stages, first + batch);
        ptx::wgmma_wait<in_flight>();
        if (first == in_flight * batch) stages.release(previous, block > 0);
        Fragment values[batch];
        decode_b(values, elements, scales, first);
        multiply(sums, values, stages, first, true);
      }
      previous = stages.stage();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    stages.release(previous, k_blocks > 0);
  }

  /// FP32 block scales: each 128 of K is summed from zero, and then scaled.
  SB_INLINE void sum_with_promotion(Sums& sums, Stages<C>& stages, int k_blocks) const {
    constexpr int batch = 4;
    constexpr int promotion_steps = promotion_k / step_k;
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block) {
      stages.wait_until_full();
      if constexpr (C.decodes_a()) decode_a(stages, block);
      Fragment elements[steps];
      load_b<batch>(elements, stages, 0);
#pragma unroll
      for (int part = 0; part < steps / promotion_steps; ++part) {
        Sums partial;
        float scales[2] = {};
#pragma unroll
        for (int row = 0; row < rows; ++row) scales[row] = ptx::load_f32(b_scales(stages, row) + 4 * part);
#pragma unroll
        for (int first = part * promotion_steps; first < (part + 1) * promotion_steps; first += batch) {
          if (first + batch < steps) load_b<batch>(elements, stages, first + batch);
          Fragment values[batch];
          decode_b(values, elements, {}, first);
          multiply(partial, values, stages, first, first > part * promotion_steps);
        }
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        // A block past K must not turn a sum of −0 into +0.
        if (part > 0 && block * C.block_k() + part * promotion_k >= p_.k) scales[0] = scales[1] = -0.0F;
#pragma unroll
        for (int i = 0; i < C.block_m / 2; ++i) sums[i] = __fmaf_rn(partial[i], scales[i / 2 % 2], sums[i]);
        ptx::pin(sums);
      }
      stages.release_and_advance();
    }
  }

  template <int Batch>
  static SB_INLINE void multiply(Sums& sums, Fragment (&values)[Batch], const Stages<C>& stages, int first,
                                 bool accumulate) {
#pragma unroll
    for (Fragment& fragment : values) ptx::pin(fragment);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      ptx::wgmma<C.multiplied(), C.multiplied()>(sums, values[i], stages.a().along_rows(first + i),
                                                 accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  /// Every byte's two values, once for each lane, so that no lookup has a bank conflict.
  SB_INLINE void fill_table() const {
#pragma unroll 4
    for (int chunk = thread(); chunk < C.table_bytes() / 16; chunk += threads) {
      ptx::fill_16_bytes(shared_ + C.table_offset() + 16 * chunk, OfB::widen(chunk / 8));
    }
    ptx::barrier_sync(1 + C.consumers(), threads);
  }

  template <int Batch>
  SB_INLINE void load_words(Fragment (&elements)[steps], const Stages<C>& stages, int first) const {
    constexpr core::TileShape shape = C.b_load();
    constexpr int second_row = C.gated() ? shape.bytes() : 32 * shape.panel_row_bytes();
    const u32 own = shape.offset(b_row(), 0);
#pragma unroll
    for (int step = first; step < first + Batch; step += 2) {
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        const u32 offset = shape.offset(0, 8 * step);
        const u32 chunk = offset & (shape.panel_row_bytes() - 16);
        u32 words[4];
        ptx::load_u32x4(stages.b().address + (own ^ chunk) + (offset - chunk + row * second_row), words);
#pragma unroll
        for (int i = 0; i < 4; ++i) elements[step + i / 2][row + i % 2 * 2] = words[i];
      }
    }
  }

  /// Loads each pair by itself, which costs less than picking it out of a word.
  template <int Batch>
  SB_INLINE void load_b(Fragment (&elements)[steps], const Stages<C>& stages, int first) const {
    if constexpr (C.looks_up_b()) {
      if (first + Batch < steps) load_words<Batch>(elements, stages, first + Batch);
      const u32 pick = 128U << 8 * (core::lane_index() % 4);
      const u32 own = shared_ + C.table_offset() + 4 * core::lane_index();
#pragma unroll
      for (int step = first; step < first + Batch; ++step) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i % 2 < rows) elements[step][i] = ptx::load_u32(__dp4a(elements[step][i], pick, own));
        }
      }
      return;
    }
    constexpr core::TileShape shape = C.b_load();
    constexpr int pair_bytes = 2 / values_in(C.b);
    constexpr int second_row = C.gated() ? shape.bytes() : 32 * shape.panel_row_bytes();
    const u32 own = shape.offset(b_row(), core::lane_index() % 4 * pair_bytes);
#pragma unroll
    for (int step = first; step < first + Batch; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i % 2 >= rows) continue;
        const u32 offset = shape.offset(0, (8 * step + i / 2 * 4) * pair_bytes);
        const u32 chunk = offset & (shape.panel_row_bytes() - 16);  // what the swizzle moves
        const u32 address = stages.b().address + (own ^ chunk) + (offset - chunk + i % 2 * second_row);
        elements[step][i] = pair_bytes == 1 ? ptx::load_u8(address) : ptx::load_u16(address);
      }
    }
  }

  /// A stage's one-byte scales for the thread's rows, decoded in pairs.
  struct BScales {
    u32 pairs[rows][steps / 2];
  };

  [[nodiscard]] SB_INLINE BScales load_b_scales(const Stages<C>& stages, int block) const {
    BScales scales = {};
    if constexpr (scales_elements(C.b_blocks)) {
      constexpr int count = C.scales_in_stage(C.b_blocks);
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        u32 words[C.scale_words(C.b_blocks)];
#pragma unroll
        for (int i = 0; i < C.scale_words(C.b_blocks); ++i) words[i] = ptx::load_u32(b_scales(stages, row) + 4 * i);
        const u32 shift = 8 * (b_start_[row] + (count % 4 != 0 ? block * count : 0));
#pragma unroll
        for (int i = 0; i < count / 2; ++i) {
          scales.pairs[row][i] = OfB::scales(__funnelshift_r(words[i / 2], words[i / 2 + 1], shift), i % 2);
        }
      }
    }
    return scales;
  }

  template <int Batch>
  static SB_INLINE void decode_b(Fragment (&values)[Batch], const Fragment (&elements)[steps], const BScales& scales,
                                 int first) {
#pragma unroll
    for (int step = first; step < first + Batch; ++step) {
      const int scale = C.b_blocks == Format::nvfp4 ? step : step / 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i % 2 >= rows) {
          values[step - first][i] = ptx::any_word();
        } else {
          const u32 pair = C.looks_up_b() ? elements[step][i] : OfB::widen(elements[step][i]);
          values[step - first][i] = OfB::scale(pair, scales.pairs[i % rows][scale / 2], scale % 2);
        }
      }
    }
  }

  /// The second operand has to be in shared memory, so the consumers decode it there together, each a stretch of a row.
  SB_INLINE void decode_a(const Stages<C>& stages, int block) const {
    constexpr int own_steps = steps * C.block_m / threads;
    const int row = thread() % C.block_m;
#pragma unroll
    for (int i = 0; i < own_steps; ++i) {
      const int step = thread() / C.block_m * own_steps + i;
      u32 scales = 0;
      if constexpr (scales_elements(C.a_blocks)) {
        const u32 start = (a_start_ + block * C.scales_in_stage(C.a_blocks)) % 4;
        scales = OfA::scales(ptx::load_u8(stages.a_scales(row) + start + step * step_k / block_length(C.a_blocks)), 0);
      }
      u32 words[4];
      const u32 from = stages.loaded_a().address + C.a_load().offset(row, step * step_k / values_in(C.a));
      values_in(C.a) == 2 ? ptx::load_u32x2(from, words) : ptx::load_u32x4(from, words);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 pair = values_in(C.a) == 2 ? __byte_perm(words[half], 0, 0x4440 + j)
                                               : words[2 * half + j / 2] >> j % 2 * 16 & 0xFFFF;
          values[j] = OfA::scale(OfA::widen(pair), scales, 0);
        }
        ptx::store_u32x4(stages.a().address + C.a_tile().offset(row, 2 * step_k * step + 16 * half), values);
      }
    }
    ptx::fence_async_proxy();
    ptx::barrier_sync(1 + C.consumers(), threads);
  }

  /// Notes where in a word the one-byte scales of this thread's rows start.
  SB_INLINE void find_scales(const Tile& tile) {
    const auto start = [&](const BlockScales& scales, int inner, int row) {
      return static_cast<u32>(reinterpret_cast<u64>(scales.data) + scales.offset(tile.outer, inner, row));
    };
    a_start_ = start(p_.a_blocks, tile.inner, tile.row + thread() % C.block_m);
    b_start_[0] = start(p_.b_columns.blocks, tile.matrix, tile.column + b_row());
    // Rows that lie 32 apart start alike.
    b_start_[1] = C.gated() ? start(p_.up_columns.blocks, tile.matrix, tile.column + b_row()) : b_start_[0];
  }

  /// Hands each warp 16 rows of the warpgroup's sums, as the epilogue wants them. In a tile of 16 rows all get the
  /// same.
  SB_INLINE void transpose(const float* sums, typename Epilogue<C>::Sums& of_warp) const {
    const u32 memory = shared_ + C.transposed_offset() + warpgroup() * C.transposed_bytes();
    constexpr int row_bytes = 4 * C.warp_sums();
    // Groups of 8 columns trade places, so that neither side has bank conflicts. It repeats every 8 rows.
    const auto at = [&](int row, int column) {
      return memory + row * row_bytes + 4 * (column ^ 8 * (row % 4 ^ row / 4));
    };
    const int quad = core::lane_index() / 4;
    const int pair = core::lane_index() % 4 * 2;

    ptx::barrier_sync(1 + warpgroup(), core::warpgroup_threads);  // the last rows have been read
#pragma unroll
    for (int i = 0; i < C.transposed_rows() / 2; ++i) {
      if (i / 2 % 2 < rows)
        ptx::store_f32(at(pair + i % 2, column()) + i / 4 * 8 * row_bytes + i / 2 % 2 * 128, sums[i]);
    }
    ptx::barrier_sync(1 + warpgroup(), core::warpgroup_threads);
    const int first_row = warp_ * core::warp_rows % C.transposed_rows();
#pragma unroll
    for (int i = 0; i < C.warp_sums() / 4; ++i) {
      ptx::load_f32x2(at(quad, i / 2 % 4 * 8 + pair) + (first_row + i % 2 * 8) * row_bytes + i / 8 * 128,
                      of_warp + 2 * i);
    }
  }

  const Params& p_;
  u32 shared_;
  int warp_;
  u32 a_start_ = 0;
  u32 b_start_[2] = {};
};

}  // namespace samebits::ops::gemm
