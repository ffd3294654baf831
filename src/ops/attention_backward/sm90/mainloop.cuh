// A consumer warpgroup's loops over the streamed tiles. A *step* takes one tile of one head.
#pragma once

#include "ops/attention_backward/sm90/products.cuh"
#include "ops/attention_backward/sm90/rings.cuh"

namespace samebits::ops::attention_backward::sm90 {

template <Config C>
class Mainloop {
 public:
  /// The warpgroup meets these of the item's tiles, at least one.
  SB_INLINE Mainloop(const Params& p, Rings<C>& rings, const Item& item, int warp_row, Range tiles)
      : rings_(rings), softmax_(p, item, warp_row), tiles_(tiles), heads_(streamed_heads<C>(p)) {}

  /// Sums dQ, or dK and dV. A product is in flight behind each stretch of arithmetic, also from one step to the next:
  ///
  ///   tensor cores   S   dP   dV   dK   next S
  ///   threads            P    dS
  SB_INLINE void sum_all(float (&grad_x)[C.x_dim / 2], float (&grad_y)[C.y_dim / 2]) {
    for_each_step([&](int tile, bool first, bool last) {
      Sums scores;
      Sums grad_weights;
      rings_.x.wait_until_full();
      start_product(scores, rings_.resident_x(), rings_.x.tile());
      ptx::wgmma_wait<1>();
      release_previous(!first);
      rings_.y.wait_until_full();
      start_product(grad_weights, rings_.resident_y(), rings_.y.tile());

      softmax_.lse.follow(rings_.x);
      finish<1>(scores);
      Rounded weights;
      softmax_.forward(scores, tile, weights);
      if constexpr (C.keys_resident()) start_gradient(grad_y, weights, rings_.y.tile());

      softmax_.delta.follow(rings_.y);
      finish<C.keys_resident() ? 1 : 0>(grad_weights);
      if constexpr (!C.keys_resident()) rings_.y.release(rings_.y.stage());
      rings_.resident.release(0, last);
      Rounded grad_scores;
      softmax_.backward(scores, grad_weights, grad_scores);
      start_gradient(grad_x, grad_scores, rings_.x.tile());
    });
    finish<0>(grad_x);
    if constexpr (C.keys_resident()) ptx::fence_operands(grad_y);
    release_previous(true);
  }

  // In a split sweep both warpgroups have the same keys. The first hands the slopes over to the second, and each does
  // its arithmetic behind one of the other's products:
  //
  //   first    S   P    dV
  //   second       dP   dS   dK

  SB_INLINE void sum_dv(float (&grad_v)[C.y_dim / 2]) {
    for_each_step([&](int tile, bool /*first*/, bool last) {
      Sums scores;
      rings_.x.wait_until_full();
      start_product(scores, rings_.resident_x(), rings_.x.tile());
      softmax_.lse.follow(rings_.x);
      finish<0>(scores);
      rings_.x.release(rings_.x.stage());
      rings_.resident.release(0, last);

      Rounded weights;
      softmax_.forward(scores, tile, weights);
      rings_.handover.wait_until_empty();
#pragma unroll
      for (int i = 0; i < C.tile_rows / 2; i += 4) ptx::store_f32x4(handover_address(i), scores + i);
      rings_.handover.publish();
      rings_.handover.advance();

      rings_.y.wait_until_full();
      start_gradient(grad_v, weights, rings_.y.tile());
      finish<0>(grad_v);
      rings_.y.release(rings_.y.stage());
    });
  }

  SB_INLINE void sum_dk(float (&grad_k)[C.x_dim / 2]) {
    for_each_step([&](int /*tile*/, bool /*first*/, bool last) {
      Sums slopes;
      Sums grad_weights;
      rings_.y.wait_until_full();
      start_product(grad_weights, rings_.resident_y(), rings_.y.tile());
      softmax_.delta.follow(rings_.y);
      rings_.handover.wait_until_full();
#pragma unroll
      for (int i = 0; i < C.tile_rows / 2; i += 4) ptx::load_f32x4(handover_address(i), slopes + i);
      __syncwarp();
      rings_.handover.release_and_advance();
      finish<0>(grad_weights);
      rings_.y.release(rings_.y.stage());
      rings_.resident.release(0, last);

      Rounded grad_scores;
      softmax_.backward(slopes, grad_weights, grad_scores);
      rings_.x.wait_until_full();
      start_gradient(grad_k, grad_scores, rings_.x.tile());
      finish<0>(grad_k);
      rings_.x.release(rings_.x.stage());
    });
  }

 private:
  using Sums = Softmax<C>::Sums;
  using Rounded = Softmax<C>::Rounded;

  /// Calls `step(tile, first, last)` in the loaders' order.
  SB_INLINE void for_each_step(auto step) {
    rings_.resident.wait_until_full();
    int tile = tiles_.end - 1;
    int head = 0;
#pragma unroll 1
    for (bool first = true, last = false; !last; first = false) {
      const bool last_head = ++head == heads_;
      last = last_head && tile == tiles_.begin;
      step(tile, first, last);
      rings_.x.advance();
      rings_.y.advance();
      if (last_head) head = 0, --tile;
    }
    rings_.resident.advance();
  }

  /// Waits for the product that writes `sums`, which `Later` others follow.
  template <int Later>
  static SB_INLINE void finish(auto& sums) {
    ptx::wgmma_wait<Later>();
    ptx::fence_operands(sums);
  }

  /// Releases the tiles that the last step's gradients have read.
  SB_INLINE void release_previous(bool really) const {
    rings_.x.release_previous(really);
    if constexpr (C.keys_resident()) rings_.y.release_previous(really);
  }

  /// Where sums `i` to `i` + 3 pass to the thread with the same place in the other warpgroup.
  [[nodiscard]] SB_INLINE u32 handover_address(int i) const {
    return rings_.handover.address() + 4 * i * core::warpgroup_threads + 16 * (threadIdx.x % core::warpgroup_threads);
  }

  Rings<C>& rings_;
  Softmax<C> softmax_;
  Range tiles_;
  int heads_;
};

}  // namespace samebits::ops::attention_backward::sm90
