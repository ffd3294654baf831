// A sweep of attention's backward pass on mma.sync and cp.async. The blocks are persistent, and each of their eight
// warps both copies and computes.
#pragma once

#include "ops/attention_backward/common/epilogue.cuh"
#include "ops/attention_backward/common/scheduler.cuh"
#include "ops/attention_backward/sm80/mainloop.cuh"

namespace samebits::ops::attention_backward::sm80 {

template <Config C>
SB_INLINE void process(const Params& p, const Item& item, Role<C> role) {
  const auto sum = [&](float* grad_x, float* grad_y) {
    if (!uniform(item.tiles).empty()) sum_gradients<C>(p, item, role, grad_x, grad_y);
  };
  const auto write = [&](auto& sums, bool of_x) {
    write_gradient<C.dtype>(sums, of_x ? p.scale : 1, of_x ? p.grad_x : p.grad_y, item, item.first_row + role.row());
  };
  if constexpr (C.split()) {
    float either[greater<int>(C.x_dim, C.y_dim) / 2] = {};
    sum(either, either);
    write(either, role.sums_x());
  } else {
    float grad_x[C.x_dim / 2] = {};
    float grad_y[C.y_dim / 2] = {};
    sum(grad_x, grad_y);
    if constexpr (C.keys_resident()) write(grad_y, false);
    write(grad_x, true);
  }
}

template <Config C>
__global__ void __launch_bounds__(C.threads, 1) attention_backward_sm80(const __grid_constant__ Params p) {
  static_assert(core::fits_shared_memory<C.shared().bytes, 1024 * C.shared_kib>());
  const Role<C> role = {core::warp_index()};
  // An item stays in shared memory, so that its fields need not hold registers.
  auto* items = static_cast<Item*>(__cvta_shared_to_generic(ptx::shared_base() + C.shared().items));

  // dQ's sweep reads nothing that the keys' sweep writes. It may start once that one has seen the statistics complete.
  if (!p.overlaps) ptx::pdl_wait();
  if constexpr (C.keys_resident()) ptx::pdl_launch_dependents();

  // The first warp finds the next item while the others may still read the last one.
  static_assert(C.item_slots == 2);
#pragma unroll 1
  for (int slot = 0;; slot ^= 1) {
    if (role.warp == 0) {
      const Item item = next_item<C>(p);
      if (core::lane_index() == 0) items[slot] = item;
    }
    __syncthreads();
    if (core::uniform(items[slot].batch) < 0) break;
    process<C>(p, items[slot], role);
  }
  // Whoever waits for this kernel must also find the one before it complete.
  if (blockIdx.x == 0) ptx::pdl_wait();
}

}  // namespace samebits::ops::attention_backward::sm80
