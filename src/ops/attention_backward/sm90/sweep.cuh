// A sweep of attention's backward pass on Hopper. The blocks are persistent and warp-specialized: three producer warps
// load the streamed x, the streamed y and the resident rows, and each consumer warpgroup has 64 resident rows.
#pragma once

#include "ops/attention_backward/sm90/epilogue.cuh"
#include "ops/attention_backward/sm90/load.cuh"
#include "ops/attention_backward/sm90/scheduler.cuh"

namespace samebits::ops::attention_backward::sm90 {

template <Config C>
SB_INLINE void for_each_item(Rings<C>& rings, auto process) {
#pragma unroll 1
  for (;; rings.items.release()) {
    const Item& item = rings.items.receive();
    if (core::uniform(item.batch) < 0) return;
    process(item);
  }
}

/// Releases tiles that none of the warpgroup's rows meets.
template <Config C>
SB_INLINE void skip_tiles(const Params& p, Rings<C>& rings, int tiles, const PingPong<C.consumers>& ping_pong) {
#pragma unroll 1
  for (int steps = tiles * streamed_heads<C>(p); steps > 0; --steps) {
    rings.x.wait_until_full();
    rings.y.wait_until_full();
    __syncwarp();
    rings.x.release_and_advance();
    rings.y.release_and_advance();
    if constexpr (C.ping_pong) ping_pong.wait_turn(), ping_pong.pass_turn();
  }
}

template <Config C>
SB_INLINE void sum_gradients(const Params& p, Rings<C>& rings, const Item& item, int warp, Gradients<C>& gradients, const PingPong<C.consumers>& ping_pong) {
  const auto uniform = [](Range range) { return Range{core::uniform(range.begin), core::uniform(range.end)}; };
  const Range all = uniform(item.tiles);
  if (all.empty()) return;
  const int first = item.first_row + warp / core::warpgroup_warps * core::warpgroup_rows;
  Range own = uniform(tiles_seen_by<C>(item.sequence, {first, first + core::warpgroup_rows}));
  if (own.empty()) own = {all.begin, all.begin};

  // Once the resident rows are all in registers, the next item's can follow them.
  constexpr bool releases_early = C.held == (C.has_grad_x() ? 2 : 1);
  rings.resident.wait_until_full();
  Mainloop<C> mainloop(p, rings, item, warp, ping_pong);
  __syncwarp();
  if constexpr (releases_early) rings.resident.release_and_advance();
  skip_tiles(p, rings, all.end - own.end, ping_pong);
  if (!own.empty()) mainloop.run(own, gradients);
  if constexpr (!releases_early) rings.resident.release_and_advance();
  skip_tiles(p, rings, own.begin - all.begin, ping_pong);
}

template <Config C>
SB_INLINE void consume(const Params& p, u32 shared, int warp) {
  Rings<C> rings(shared);
  const PingPong<C.consumers> ping_pong(warp / 4);
  for_each_item(rings, [&](const Item& item) {
    Gradients<C> gradients;
    sum_gradients(p, rings, item, warp, gradients, ping_pong);
    if constexpr (C.has_grad_y()) write_gradient<C.dtype>(gradients.y, 1, p.grad_y, item, warp);
    if constexpr (C.has_grad_x()) write_gradient<C.dtype>(gradients.x, p.scale, p.grad_x, item, warp);
  });
  ping_pong.drain();
}

template <Config C>
SB_INLINE void produce(const Params& p, u32 shared, int warp) {
  Rings<C> rings(shared);
  const u32 tail_barriers = shared + C.shared().tail_barriers;
  if (warp == 1) {
    StreamLoader<C, decltype(rings.y)> y(p, rings.y, p.y, p.statistics.delta, tail_barriers + 8);
    return for_each_item(rings, [&](const Item& item) { y.load(item); });
  }
  if (warp == 2) return for_each_item(rings, [&](const Item& item) { load_resident(p, rings, item); });

  // This warp also schedules. So a block draws a ticket only near the end of its item, which balances the load.
  StreamLoader<C, decltype(rings.x)> x(p, rings.x, p.x, p.statistics.lse, tail_barriers);
#pragma unroll 1
  for (;; rings.items.advance()) {
    rings.items.post(next_item<C>(p));
    const Item& item = rings.items.receive();
    if (item.batch < 0) break;
    x.load(item);
  }
  // Whoever waits for this kernel must also find the one before it complete.
  if (blockIdx.x == 0) ptx::pdl_wait();
}

template <Config C>
__global__ void __launch_bounds__(C.threads(), 1) attention_backward_sm90(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared().bytes>() && C.x_stages() >= 2);
  const u32 shared = ptx::shared_base();
  const auto set_up = [&] {
    if (threadIdx.x == 0) {
      Rings<C>(shared).init();
      ptx::mbarrier_init(shared + C.shared().tail_barriers, 1);
      ptx::mbarrier_init(shared + C.shared().tail_barriers + 8, 1);
    }
  };
  // No sweep reads what another writes. So each fills the SMs that the one before leaves idle, up to dQ's, the last.
  const auto started = [&](auto role) {
    return [&, role](int warp) {
      if (!p.overlaps) ptx::pdl_wait();
      if constexpr (C.keys_resident()) ptx::pdl_launch_dependents();
      role(warp);
    };
  };
  core::start_roles<3, C.consumers, C.consumer_registers()>(set_up,
                                                            started([&](int warp) { produce<C>(p, shared, warp); }),
                                                            started([&](int warp) { consume<C>(p, shared, warp); }));
}

}  // namespace samebits::ops::attention_backward::sm90
