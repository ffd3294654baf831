// Hopper's loads and products for ../../common/backward/gradient.cuh.
#pragma once

#include "device/core/ring.cuh"
#include "ops/gdn/common/backward/gradient.cuh"
#include "ops/gdn/sm90/backward/config.h"
#include "ops/gdn/sm90/fragments.cuh"

namespace samebits::ops::gdn::sm90::backward {

template <ChunksConfig C>
struct ChunkLoads {
  static_assert(core::fits_shared_memory<C.shared().bytes>());

  using Item = ChunkItem<C, Params, core::SharedTile>;
  using Stages = core::Ring<C.stages(), C.stage_bytes(), false>;
  using Vectors = core::Ring<1, 0, false>;

  static SB_INLINE ptx::Coordinates origin(const Item& item, int head, int column) {
    return {static_cast<int>(item.chunk.span.batch), item.chunk.span.first + item.chunk.start, head, column};
  }

  static SB_INLINE void load_vectors(const Item& item, Vectors& ring) {
    ring.fill(2 * C.key_tile().bytes(), [&](u32 barrier) {
      Item::queries().template load<1>(item.p.q, origin(item, item.key_head, 0), barrier);
      Item::keys().template load<1>(item.p.k, origin(item, item.key_head, 0), barrier);
    });
  }

  static SB_INLINE void load_slices(const Item& item, Stages& ring) {
    const Params& p = item.p;
    item.for_each_head([&](int head) {
#pragma unroll 1
      for (int slice = 0; slice < p.slices(); ++slice) {
        const typename Item::Stage stage = {ring.address()};
        ring.fill(C.stage_bytes(), [&](u32 barrier) {
          ptx::bulk_load(stage.address, p.slab(item.tile, head, slice, false), 2 * Item::slab, barrier);
          stage.d_out().template load<1>(p.grad, origin(item, head, slice * slice_rows), barrier);
          ptx::bulk_load(stage.factors(0).address, p.record(item.tile, head), Record::gate_bytes, barrier);
        });
      }
    });
  }
};

/// One warpgroup's work on one item.
template <ChunksConfig C, bool Keys>
class ChunkGradient {
 public:
  using Loads = ChunkLoads<C>;
  using Item = Loads::Item;

  SB_INLINE ChunkGradient(const Item& item, int warp) : gradient_{item, warp} {}

  SB_INLINE void run(Loads::Stages& stages, Loads::Vectors& vectors) {
    const Item& item = gradient_.item;
    vectors.wait_until_full();
    if (item.chunk.length < chunk_tokens) {
      clear_tail<gradient_threads>(Item::queries().address, 2 * C.key_tile().bytes(), item.chunk.length,
                                   gradient_barrier);
    }
    item.for_each_head([&](int head) {
      Head sums = {};
#pragma unroll 1
      for (int slice = 0;; ++slice) {
        stages.wait_until_full();
        take_slice(sums, {stages.address()}, head, slice);
        if (slice + 1 == item.p.slices()) break;
        release(stages);
      }
      finish_head(sums, {stages.address()}, head);
      release(stages);
    });
    gradient_.store();
    ptx::fence_async_proxy();
    release(vectors);
  }

 private:
  using Own = Gradient<C, Item, Keys>;
  using Head = Own::Head;
  using Row = Own::Row;
  using Stage = Item::Stage;
  using Square = Item::Square;

  static SB_INLINE void release(auto& ring) {
    ptx::mbarrier_arrive(ring.empty_barrier());
    ring.advance();
  }

  /// Issues sums (+)= a · bᵀ, or a · b if `Transposed`, and leaves the group open.
  template <bool Transposed, int Steps = chunk_steps, int Count>
  static SB_INLINE void start(float (&sums)[Count], auto a, auto b, bool accumulate) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      ptx::wgmma<C.input, C.input, Transposed>(sums, a.k_major(step), Transposed ? b.mn_major(step) : b.k_major(step),
                                               accumulate || step > 0);
    }
  }

  /// Adds factors · values · state to the gradient.
  SB_INLINE void add_state_term(Square values, Item::KeyTile state, const float (&factors)[2], float (&dots)[2]) {
#pragma unroll
    for (int panel = 0; panel < C.key_tile().panels(); ++panel) {
      SquareSums term;
      ptx::wgmma_fence();
      start<true>(term, values, Square{state.address + panel * square.bytes()}, false);
      ptx::wgmma_commit();
      const auto vectors = gradient_.template own_part<chunk_steps>(panel * chunk_steps);
      wait<0>(term);
      gradient_.add_term(panel * chunk_steps, term, vectors, factors, dots);
    }
  }

  SB_INLINE void take_slice(Head& sums, Stage stage, int head, int slice) {
    const Square reader = gradient_.reader_of(stage);
    ptx::fence_operands(sums.pairs);
    ptx::wgmma_fence();
    start<false>(sums.pairs, reader, stage.errors(), true);
    ptx::wgmma_commit();
    const Row rows[] = {gradient_.row(stage, 0), gradient_.row(stage, 1)};
    add_state_term(reader, stage.state(), {rows[0].reading, rows[1].reading}, sums.reads);
    ptx::fence_operands(sums.pairs);
    if constexpr (Keys) {
      add_state_term(stage.errors(), stage.d_state(), {rows[0].writing, rows[1].writing}, sums.writes);
    } else {
      gradient_.make_up(sums, stage, head, slice);
    }
  }

  SB_INLINE void finish_head(const Head& sums, Stage stage, int head) {
    SquareSums dots;
    ptx::wgmma_fence();
    start<false, C.key_steps>(dots, gradient_.own(), Item::keys(), false);
    ptx::wgmma_commit();
    gradient_.read_norms(stage);
    meet();  // the last head's matrices and terms have been read
    wait<0>(dots);
    Fragments<C.input> weights = {gradient_.weigh_pairs(sums, dots, stage)};
    ptx::fence_async_proxy();
    meet();
    weights.template start<true>(gradient_.total, [](int step) { return Item::keys().mn_major(step); }, true);
    if constexpr (Keys) {
      start<true>(gradient_.total, Item::transposed(false), Item::queries(), true);
      start<true>(gradient_.total, Item::transposed(true), Item::keys(), true);
    }
    ptx::wgmma_commit();
    wait<0>(gradient_.total);
    gradient_.store_gates(head);
  }

  Own gradient_;
};

template <ChunksConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_backward_chunks(const __grid_constant__ Params p) {
  using Loads = ChunkLoads<C>;
  using Item = Loads::Item;
  const u32 shared = ptx::shared_base();
  typename Loads::Stages stages(shared, shared + C.shared().stage_barriers);
  typename Loads::Vectors vectors(shared + C.shared().queries, shared + C.shared().vector_barriers);
  const auto set_up = [&] {
    if (threadIdx.x != 0) return;
    stages.init(2 * core::warpgroup_threads);
    vectors.init(2 * core::warpgroup_threads);
  };
  // The next item's slices load while its q and k still wait for their place.
  const auto produce = [&](int warp) {
    Item::for_each(p, [&](const Item& item) {
      if (!item.chunk.span.padding()) warp == 0 ? Loads::load_slices(item, stages) : Loads::load_vectors(item, vectors);
    });
  };
  const auto take_items = [&]<bool Keys>(int warp) {
    Item::for_each(p, [&](const Item& item) {
      item.chunk.span.padding() ? item.store_zeros(Keys, warp)
                                : ChunkGradient<C, Keys>(item, warp).run(stages, vectors);
    });
  };
  const auto consume = [&](int warp) {
    warp < core::warpgroup_warps ? take_items.template operator()<false>(warp)
                                 : take_items.template operator()<true>(warp - core::warpgroup_warps);
  };
  core::run_roles<2, 2, 232>(set_up, produce, consume);
}

}  // namespace samebits::ops::gdn::sm90::backward
