// How a sweep's chunks pass through shared memory. Two whole chunks don't fit 99 KiB. So only the *vectors*, k and q,
// load a chunk ahead. The *rest*, which is the values and the record, loads behind the chunk's products with the state.
#pragma once

#include "ops/gdn/common/fragments.cuh"
#include "ops/gdn/sm80/loads.cuh"

namespace samebits::ops::gdn::sm80 {

template <SweepLayout L>
struct Pipeline {
  struct Stage {
    u32 address;

    [[nodiscard]] SB_INLINE Tile<L.key_tile> keys() const { return {address}; }
    [[nodiscard]] SB_INLINE Tile<L.key_tile> queries() const { return {address + L.key_tile.bytes()}; }
  };

  static SB_INLINE Tile<square> values() { return {ptx::shared_base() + L.values()}; }
  static SB_INLINE u32 record() { return ptx::shared_base() + L.record(); }

  /// Takes a span's chunks, from the last to the first if `Reverse`. Once the vectors are there, `take(chunk, stage)`
  /// begins. It calls `wait_for_rest`, `put_results` and `for_each_result`, in that order.
  template <bool Reverse = false>
  static SB_INLINE void run(const recurrent::Span& span, auto load_vectors, auto load_rest, auto take) {
    const int count = ceil_div(span.length, chunk_tokens);
    const auto chunk = [&](int turn) { return chunk_of(span, Reverse ? count - 1 - turn : turn); };
    const auto stage = [](u32 turn) { return Stage{ptx::shared_base() + turn % L.stages() * L.stage_bytes()}; };
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      if (L.stages() == 1 || turn == 0) load_vectors(chunk(turn), stage(turn));
      ptx::cp_async_commit();
      load_rest(chunk(turn));
      ptx::cp_async_commit();
      if (L.stages() > 1 && turn + 1 < count) load_vectors(chunk(turn + 1), stage(turn + 1));
      ptx::cp_async_commit();
      ptx::cp_async_wait<2>();
      __syncthreads();
      take(chunk(turn), stage(turn));
    }
  }

  static SB_INLINE recurrent::TokenTile chunk_of(const recurrent::Span& span, int index) {
    return {span, index * chunk_tokens, lesser(span.length - index * chunk_tokens, chunk_tokens)};
  }

  static SB_INLINE void wait_for_rest() {
    ptx::cp_async_wait<1>();
    __syncthreads();
  }

  /// Transposes the warp's results into the columns of the values that it alone has read.
  template <DType Type>
  static SB_INLINE void put_results(const Fragments<Type>& results, int warp) {
    __syncwarp();
#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      ptx::stmatrix_trans(values().address + transposed_part(warp, step), results.words[step]);
    }
  }

  /// Ends a chunk, and calls `visit(words, token, byte)` for the thread's 16-byte pieces of the results. They are those
  /// that it also loads, so the next chunk's values need no barrier of their own.
  template <class Visit>
  static SB_INLINE void for_each_result(Visit visit) {
    __syncthreads();
    values().template for_each_chunk<block_threads>(ptx::fresh_thread_index(), [&](u32 from, int token, int byte) {
      u32 words[4];
      ptx::load_u32x4(from, words);
      visit(words, token, byte);
    });
  }
};

}  // namespace samebits::ops::gdn::sm80
