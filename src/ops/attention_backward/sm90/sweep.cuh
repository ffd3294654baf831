// A sweep of attention's backward pass on Hopper. The blocks are persistent and warp-specialized: four producer warps
// load the streamed x, the streamed y, and the 64 resident rows of each of the two consumer warpgroups.
#pragma once

#include "ops/attention_backward/common/epilogue.cuh"
#include "ops/attention_backward/common/scheduler.cuh"
#include "ops/attention_backward/sm90/load.cuh"
#include "ops/attention_backward/sm90/mainloop.cuh"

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
SB_INLINE void skip_tiles(const Params& p, Rings<C>& rings, int tiles) {
#pragma unroll 1
  for (int steps = tiles * streamed_heads<C>(p); steps > 0; --steps) {
    rings.x.wait_until_full();
    rings.y.wait_until_full();
    __syncwarp();
    rings.x.release_and_advance();
    rings.y.release_and_advance();
  }
}

template <Config C>
SB_INLINE void consume(const Params& p, u32 shared, int warp) {
  const int warpgroup = warp / core::warpgroup_warps;
  Rings<C> rings(shared, warpgroup);
  for_each_item(rings, [&](const Item& item) {
    const Range rows = uniform(rows_of<C>(item, warpgroup));
    const int warp_row = rows.begin + warp % core::warpgroup_warps * core::warp_rows;
    const auto run = [&](auto sum) {
      const Range all = uniform(item.tiles);
      const Range own = uniform(tiles_seen_by<C>(item.sequence, rows));
      skip_tiles(p, rings, own.empty() ? all.size() : all.end - own.end);
      if (own.empty()) return;
      sum(Mainloop<C>(p, rings, item, warp_row, own));
      skip_tiles(p, rings, own.begin - all.begin);
    };

    float grad_x[C.x_dim / 2] = {};
    float grad_y[C.y_dim / 2] = {};
    const auto write_x = [&] { write_gradient<C.dtype>(grad_x, p.scale, p.grad_x, item, warp_row); };
    const auto write_y = [&] { write_gradient<C.dtype>(grad_y, 1, p.grad_y, item, warp_row); };
    if constexpr (!C.split()) {
      run([&](Mainloop<C>&& loop) { loop.sum_all(grad_x, grad_y); });
      if constexpr (C.keys_resident()) write_y();
      write_x();
    } else if (warpgroup == 0) {
      run([&](Mainloop<C>&& loop) { loop.sum_dv(grad_y); });
      write_y();
    } else {
      run([&](Mainloop<C>&& loop) { loop.sum_dk(grad_x); });
      write_x();
    }
  });
}

template <Config C>
SB_INLINE void produce(const Params& p, u32 shared, int warp) {
  Rings<C> rings(shared, warp % 2);
  const u32 tail_barriers = shared + C.shared().tail_barriers;
  if (warp >= 2) return for_each_item(rings, [&](const Item& item) { load_resident(p, rings, item, warp % 2); });
  if (warp == 1) {
    StreamLoader<C, decltype(rings.y)> y(p, rings.y, p.y, p.statistics.delta, tail_barriers + 8);
    return for_each_item(rings, [&](const Item& item) { y.load(item); });
  }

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
__global__ void __launch_bounds__(C.threads, 1) attention_backward_sm90(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared().bytes>() && C.x_stages() >= 2);
  const u32 shared = ptx::shared_base();
  const auto set_up = [&] {
    if (threadIdx.x == 0) Rings<C>::init(shared);
  };
  // dQ's sweep reads nothing that the keys' sweep writes. It may start once that one has seen the statistics complete.
  const auto started = [&](auto role) {
    return [&, role](int warp) {
      if (!p.overlaps) ptx::pdl_wait();
      if constexpr (C.keys_resident()) ptx::pdl_launch_dependents();
      role(warp);
    };
  };
  core::start_roles<core::warpgroup_warps, C.consumers, C.consumer_registers>(
      set_up, started([&](int warp) { produce<C>(p, shared, warp); }),
      started([&](int warp) { consume<C>(p, shared, warp); }));
}

}  // namespace samebits::ops::attention_backward::sm90
