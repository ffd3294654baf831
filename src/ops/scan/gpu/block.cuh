// The body of the scan kernel, for any operator: one pass over memory, a tile at a time.
//
// The producer warp takes a tile, starts its bulk copy, and looks back for its carries. Meanwhile the workers find the
// tile's total and publish it. Once both are done the workers scan the tile, and the producer stores it. In a
// portable kernel the workers load and store the tile themselves (chunks.cuh).
#pragma once

#include "ops/scan/gpu/chunks.cuh"
#include "ops/scan/gpu/tile_scheduler.cuh"
#include "ops/scan/gpu/worker.cuh"

namespace samebits::ops::scan {

template <class B>
SB_INLINE TileMessage message_of(const Params& params, const TileRange& tile) {
  const auto* x = static_cast<const typename B::Source*>(params.x) + params.layout.offset(in_x, tile.row, tile.begin);
  auto* out = static_cast<typename B::Out*>(params.out) + params.layout.offset(in_out, tile.row, tile.begin);
  const auto shift = [](const void* at) {
    return static_cast<int>(reinterpret_cast<u64>(at) % SharedLayout::alignment);
  };
  const int x_shift = B::widens ? shift(out) : shift(x);
  const int out_shift = B::has_one_stage ? x_shift : shift(out);
  return {.tile = tile,
          .x = x,
          .out = out,
          .x_shift = x_shift,
          .out_shift = out_shift,
          .loaded = B::widens ? Span{} : chunk_span<B::step>(params, in_x, x, tile.count),
          .stored = (out_shift - shift(out)) % 16 == 0 ? chunk_span<B::step>(params, in_out, out, tile.count) : Span{}};
}

// A tile waits for the slowest load before it. Left alone, the blocks fall into step: all load, all wait while memory
// idles, and all store. Three things keep them out of step. An SM's blocks start one after another; a ticket is drawn
// only when its load can start at once; and L2 fetches the tiles of the next few microseconds, in order.

/// Waits for the kernel before this one, and then for this block's turn on its SM.
template <class B>
SB_INLINE void start_in_turn(const Params& params) {
  constexpr u32 nanoseconds_apart = 400;
  constexpr u32 turns_fetched = sizeof(typename B::In) <= 4 ? 2 : 1;  // while `prepare` runs
  const u32 turn = blockIdx.x / params.sms;
  if (turn < turns_fetched && core::lane_index() == 0)
    Chunks<B>::prefetch(params, TileScheduler<B::tiling>(params).numbered(blockIdx.x));
  ptx::pdl_wait_and_launch_dependents();
  if (turn > 0) __nanosleep(turn * nanoseconds_apart);
}

/// The distance counts tiles, and comes to about 33 KB of input for each SM. Twice as much is evicted before its use.
template <class B>
SB_INLINE u32 prefetch_distance(const Params& params) {
  return params.sms * 8 / greater<u32>(sizeof(typename B::In) + sizeof(typename B::Out), 4);
}

template <class B, class Init>
SB_INLINE void produce(const Params& params, const typename B::Monoid& monoid, Init init) {
  const bool leads = core::lane_index() == 0;
  TileMessage& message = B::message();
  TileScheduler<B::tiling> tiles(params);
  if constexpr (B::tiling == Tiling::chained) start_in_turn<B>(params);
  if constexpr (B::tiling == Tiling::segments) {
    ptx::pdl_wait_and_launch_dependents();
    if (offsets_decrease(params)) {
      if (leads) message.tile.count = 0;
      __syncwarp();
      ptx::named_barrier_arrive(announced, block_threads);
      return;
    }
  }

  for (bool first = true;; first = false) {
    const TileRange tile = tiles.next(message.tile);
    __syncwarp();
    if (leads) message = message_of<B>(params, tile);
    if (!takes_tickets(B::tiling) && first) {
      // So far, all has overlapped the kernel before this one.
      if (leads) Chunks<B>::prefetch(params, tile);
      ptx::pdl_wait_and_launch_dependents();
    }
    if (leads) Chunks<B>::load(message);
    __syncwarp();
    ptx::named_barrier_arrive(announced, block_threads);
    if (tile.count == 0) return;

    if (leads) B::init() = init();
    if constexpr (B::tiling == Tiling::chained) {
      if (leads) Chunks<B>::prefetch(params, tiles.numbered(tiles.number() + prefetch_distance<B>(params)));
    }
    look_back<B>(params, monoid, message.tile);
    ptx::named_barrier_arrive(carried, block_threads);
    ptx::named_barrier_sync(scanned, block_threads);
    if (leads) Chunks<B>::store(message);
    __syncwarp();
  }
}

template <class B>
SB_INLINE void work(const Params& params, const typename B::Monoid& monoid) {
  const TileMessage& message = B::message();
  ptx::pdl_wait_and_launch_dependents();
  for (u32 parity = 0;; parity ^= 1) {
    ptx::named_barrier_sync(announced, block_threads);
    if (message.tile.count == 0) return;
    Chunks<B>::request(message);
    Worker<B> worker(params, monoid, message);
    gather<B>(params, message);
    Chunks<B>::wait(parity);
    worker.reduce();
    ptx::named_barrier_sync(carried, block_threads);
    worker.scan();
    Chunks<B>::release(message);
    scatter<B>(params, message);
    ptx::named_barrier_sync(scanned, block_threads);
  }
}

/// `init()` gives the value that every result starts from, and may read global memory.
template <class B, class Init>
SB_INLINE void run_block(const Params& params, const typename B::Monoid& monoid, Init init) {
  if (!B::portable && threadIdx.x == workers) {
    ptx::mbarrier_init(B::loaded_barrier(), 1);
    ptx::mbarrier_init(B::siblings_barrier(), 1);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
  if constexpr (B::tiling == Tiling::cluster) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  core::warp_index() < workers / core::warp_threads ? work<B>(params, monoid) : produce<B>(params, monoid, init);
}

/// Runs before a kernel that takes tickets.
template <bool Segments>
SB_INLINE void prepare(const Params& params) {
  const TileStates& states = params.states;
  const i64 thread = i64{blockIdx.x} * prepare_threads + threadIdx.x;
  const i64 threads = i64{gridDim.x} * prepare_threads;
  // The scan waits for this kernel's end, and so for the one before. Until then it only has L2 fetch its first tiles.
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  for (i64 i = thread; i < states.cleared_words(); i += threads) states.words[i] = 0;
  if constexpr (Segments) {
    const Cuts& cuts = params.cuts;
    // A search is a chain of misses, so the blocks share them out.
    for (i64 i = i64{threadIdx.x} * gridDim.x + blockIdx.x; i <= params.row_tiles; i += threads) {
      static_cast<Boundary*>(states.boundaries())[i] = boundary_at(cuts, lesser(i * window_length, cuts.length));
    }
    int disordered = 0;
#pragma unroll 4
    for (i64 i = thread + 1; i < cuts.count; i += threads) disordered |= cuts[i] < cuts[i - 1] ? 1 : 0;
    disordered = __syncthreads_or(disordered);
    if (threadIdx.x == 0) states.order_flags()[blockIdx.x] = disordered;
  }
}

}  // namespace samebits::ops::scan
