// The portable loads and products for ../../common/backward/gradient.cuh. Shared memory holds either a slice or q and
// k, so the products with the state read their q or k from global memory.
#pragma once

#include "ops/gdn/common/backward/gradient.cuh"
#include "ops/gdn/sm80/backward/config.h"
#include "ops/gdn/sm80/loads.cuh"
#include "ops/gdn/sm80/products.cuh"

namespace samebits::ops::gdn::sm80::backward {

/// One warpgroup's work on one item.
template <ChunksConfig C, bool Keys>
class ChunkGradient {
 public:
  using Item = ChunkItem<C, Params, Tile>;

  SB_INLINE ChunkGradient(const Item& item, int warp) : gradient_{item, warp} {}

  SB_INLINE void run() {
    gradient_.item.for_each_head([&](int head) {
      Head sums = {};
#pragma unroll 1
      for (int slice = 0;; ++slice) {
        replace([&] { load_slice(head, slice); });
        take_slice(sums, head, slice);
        if (slice + 1 == gradient_.item.p.slices()) break;
      }
      replace([&] { load_vectors(); });
      finish_head(sums, head);
    });
    gradient_.store();
  }

 private:
  static_assert(core::fits_shared_memory<C.shared().bytes, least_shared_bytes>());

  using Own = Gradient<C, Item, Keys>;
  using Head = Own::Head;
  using Row = Own::Row;
  using Mma = Products<C.input>;
  using Operand = Fragments<C.input>;

  static SB_INLINE Item::Stage stage() { return {ptx::shared_base()}; }

  /// Loads over what both warpgroups have been reading. The warp's index is then read anew, or else all that follows
  /// from it would be worked out once, and spilled.
  SB_INLINE void replace(auto load) {
    meet();
    load();
    ptx::cp_async_wait_all();
    meet();
    gradient_.warp = ptx::fresh_thread_index() / core::warp_threads % core::warpgroup_warps;
  }

  /// The item's next slabs follow these in the workspace, and come to L2 meanwhile.
  SB_INLINE void load_slice(int head, int slice) const {
    constexpr int bytes = 2 * Item::slab;
    const Item& item = gradient_.item;
    const Params& p = item.p;
    const u8* slabs = p.slab(item.tile, head, slice, false);
    load_bytes<bytes, C.threads>(stage().address, slabs);
    load_tokens<C.threads>(stage().d_out(), p.grad, item.chunk, head, slice * slice_rows);
    load_bytes<Record::gate_bytes, C.threads>(stage().factors(0).address, p.record(item.tile, head));
    if (slice + 1 == p.slices() && head + 1 == (item.key_head + 1) * p.operands.ratio) return;
#pragma unroll 1
    for (int byte = 128 * ptx::fresh_thread_index(); byte < bytes; byte += 128 * C.threads)
      ptx::prefetch_to_l2(slabs + bytes + byte);
  }

  SB_INLINE void load_vectors() const {
    const Item& item = gradient_.item;
    load_tokens<C.threads>(Item::queries(), item.p.q, item.chunk, item.key_head);
    load_tokens<C.threads>(Item::keys(), item.p.k, item.chunk, item.key_head);
  }

  /// A step of the warp's q or k. Rows past the sequence's end repeat its last, and are dropped later.
  [[nodiscard]] SB_INLINE Mma::Block fetch_own(int step) const {
    const Item& item = gradient_.item;
    const recurrent::TokenTile& chunk = item.chunk;
    typename Mma::Block block;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int token = chunk.span.first + chunk.start + lesser(row_of(gradient_.warp, i), chunk.length - 1);
      const u8* row = recurrent::at(Keys ? item.p.k : item.p.q, chunk.span.batch, token, item.key_head, 2);
      block.words[0][i / 2] = *(reinterpret_cast<const u32*>(row) + column_of(0) / 2 + (8 * step + i / 4 * 4));
    }
    return block;
  }

  [[nodiscard]] SB_INLINE Operand own_rows(Item::Square tile) const { return Mma::own_rows(tile, gradient_.warp); }

  SB_INLINE void take_slice(Head& sums, int head, int slice) {
    const Operand reader = own_rows(gradient_.reader_of(stage()));
    Mma::add(sums.pairs, reader, Mma::rows_of(stage().errors()));
    const Operand errors = Keys ? own_rows(stage().errors()) : Operand();
    const Row rows[] = {gradient_.row(stage(), 0), gradient_.row(stage(), 1)};
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      const auto vectors = fetch_own(step);
      const auto add_term = [&](const Operand& values, auto state, const float (&factors)[2], float (&dots)[2]) {
        float term[8] = {};
        Mma::add(term, values, Mma::columns_of(state, step));
        gradient_.add_term(step, term, vectors, factors, dots);
      };
      add_term(reader, stage().state(), {rows[0].reading, rows[1].reading}, sums.reads);
      if constexpr (Keys) add_term(errors, stage().d_state(), {rows[0].writing, rows[1].writing}, sums.writes);
      __syncwarp();  // or else ptxas starts so many steps at once that it spills
    }
    if constexpr (!Keys) gradient_.make_up(sums, stage(), head, slice);
  }

  SB_INLINE void finish_head(const Head& sums, int head) {
    SquareSums dots = {};
#pragma unroll
    for (int step = 0; step < C.key_steps; ++step) {
      Mma::add(dots, gradient_.template own_part<1>(step), Mma::rows_of(Item::keys()), step);
    }
    gradient_.read_norms(stage());
    const Operand weights = gradient_.weigh_pairs(sums, dots, stage());
    meet();
    Mma::add(gradient_.total, weights, Mma::columns_of(Item::keys()));
    if constexpr (Keys) {
      Mma::add(gradient_.total, own_rows(Item::transposed(false)), Mma::columns_of(Item::queries()));
      Mma::add(gradient_.total, own_rows(Item::transposed(true)), Mma::columns_of(Item::keys()));
    }
    gradient_.store_gates(head);
  }

  Own gradient_;
};

template <ChunksConfig C>
__global__ void __launch_bounds__(C.threads, 1) gdn_backward_chunks_sm80(const __grid_constant__ Params p) {
  using Item = ChunkItem<C, Params, Tile>;
  const int warp = core::warp_index();
  const auto take_items = [&]<bool Keys>(int own_warp) {
    Item::for_each(p, [&](const Item& item) {
      item.chunk.span.padding() ? item.store_zeros(Keys, own_warp) : ChunkGradient<C, Keys>(item, own_warp).run();
    });
  };
  ptx::pdl_wait_and_launch_dependents();
  warp < core::warpgroup_warps ? take_items.template operator()<false>(warp)
                               : take_items.template operator()<true>(warp - core::warpgroup_warps);
}

}  // namespace samebits::ops::gdn::sm80::backward
