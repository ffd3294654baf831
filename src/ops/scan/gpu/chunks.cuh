// How a tile's whole 16-byte chunks move between global and shared memory. Only this differs between GPUs.
#pragma once

#include "device/ptx/bulk.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/global.cuh"
#include "device/ptx/shared.cuh"
#include "ops/scan/gpu/stage.cuh"

namespace samebits::ops::scan {

/// One thread of the producer moves them by bulk copies. It calls the first three functions, and all workers the rest.
template <class B, bool Portable = B::portable>
struct Chunks {
  using In = typename B::In;
  using Out = typename B::Out;

  /// Has L2 fetch a tile that some block will soon load.
  static SB_INLINE void prefetch(const Params& params, const TileRange& tile) {
    const auto* x = static_cast<const In*>(params.x) + params.layout.offset(in_x, tile.row, tile.begin);
    const Span span = chunk_span<B::step>(params, in_x, x, tile.count);
    if (span.count > 0) ptx::bulk_prefetch(lowest<B::step>(x, span), span.count * sizeof(*x));
  }

  static SB_INLINE void load(const TileMessage& message) {
    const int bytes = message.loaded.count * sizeof(In);
    ptx::mbarrier_arrive_expect_tx(B::loaded_barrier(), bytes);
    if (bytes == 0) return;
    ptx::bulk_load(B::address(lowest<B::step>(B::inputs(message), message.loaded)),
                   lowest<B::step>(static_cast<const In*>(message.x), message.loaded), bytes, B::loaded_barrier());
  }

  /// Returns once the stage is free.
  static SB_INLINE void store(const TileMessage& message) {
    if (message.stored.count == 0) return;
    ptx::bulk_store(lowest<B::step>(static_cast<Out*>(message.out), message.stored),
                    B::address(lowest<B::step>(B::results(message), message.stored)),
                    message.stored.count * sizeof(Out));
    ptx::tma_store_commit();
    ptx::tma_store_wait_read<0>();
  }

  /// A worker has learnt of its tile.
  static SB_INLINE void request(const TileMessage&) {}
  /// Waits until the inputs are in the stage.
  static SB_INLINE void wait(u32 parity) { ptx::mbarrier_wait(B::loaded_barrier(), parity); }
  /// A worker has written its results to the stage.
  static SB_INLINE void release(const TileMessage&) { ptx::fence_async_proxy(); }
};

/// The workers move them, by cp.async and plain stores, so the producer has nothing to do.
template <class B>
struct Chunks<B, true> {
  using In = typename B::In;
  using Out = typename B::Out;

  static SB_INLINE void prefetch(const Params&, const TileRange&) {}
  static SB_INLINE void load(const TileMessage&) {}
  static SB_INLINE void store(const TileMessage&) {}

  static SB_INLINE void request(const TileMessage& message) {
    if constexpr (B::is_staged) {
      for_each_chunk(static_cast<const In*>(message.x), B::inputs(message), message.loaded,
                     [](const In* from, u32 to) { ptx::cp_async_16(to, from); });
    }
  }

  static SB_INLINE void wait(u32) {
    ptx::cp_async_wait_all();
    ptx::named_barrier_sync(among_workers, workers);
  }

  static SB_INLINE void release(const TileMessage& message) {
    if constexpr (B::is_staged) {
      ptx::named_barrier_sync(among_workers, workers);
      for_each_chunk(static_cast<Out*>(message.out), B::results(message), message.stored, [](Out* to, u32 from) {
        u32 words[4];
        ptx::load_u32x4(from, words);
        ptx::store_u32x4(to, words);
      });
    }
  }

 private:
  /// Calls `visit` with both addresses of each of the worker's chunks of `span`.
  template <class T, class Visit>
  static SB_INLINE void for_each_chunk(T* in_tensor, const void* in_stage, Span span, Visit visit) {
    constexpr int size = sizeof(T);
    constexpr int per_chunk = 16 / size;
    T* global = lowest<B::step>(in_tensor, span);
    const u32 shared = B::address(lowest<B::step>(static_cast<const T*>(in_stage), span));
#pragma unroll 4
    for (int i = worker_index() * per_chunk; i < span.count; i += workers * per_chunk) {
      visit(global + i, shared + i * size);
    }
  }
};

}  // namespace samebits::ops::scan
