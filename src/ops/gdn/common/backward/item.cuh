// A unit of work of the third kernel: where its operands lie in shared memory, and where its results go.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/gdn/common/backward/config.h"
#include "ops/gdn/common/fragments.cuh"
#include "ops/recurrent/packed.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::gdn::backward {

/// One chunk and key head. `C` is a back end's `ChunksConfig`, and `Tile` its kind of tile.
template <auto C, class Params, template <core::TileShape> class Tile>
struct ChunkItem {
  using KeyTile = Tile<C.key_tile()>;
  using Square = Tile<square>;
  using Piece = recurrent::Packed<C.input, 8>;

  static constexpr int slab = slab_bytes(16 * C.key_steps);

  /// One slice of one value head.
  struct Stage {
    u32 address;

    [[nodiscard]] SB_INLINE KeyTile state() const { return {address}; }                         // S
    [[nodiscard]] SB_INLINE Square errors() const { return {address + C.key_tile().bytes()}; }  // E
    [[nodiscard]] SB_INLINE KeyTile d_state() const { return {address + slab}; }                // H
    [[nodiscard]] SB_INLINE Square d_corrections() const { return {errors().address + slab}; }  // X
    [[nodiscard]] SB_INLINE Square d_out() const { return {address + 2 * slab}; }
    [[nodiscard]] SB_INLINE Factors factors(int part) const { return {d_out().address + square.bytes() + part}; }
    [[nodiscard]] SB_INLINE float factor(int part, int token) const { return ptx::load_f32(factors(part).of(token)); }
  };

  const Params& p;
  recurrent::TokenTile chunk;
  int tile;
  int key_head;

  static SB_INLINE KeyTile queries() { return {ptx::shared_base() + C.shared().queries}; }
  static SB_INLINE KeyTile keys() { return {ptx::shared_base() + C.shared().keys}; }
  static SB_INLINE Square transposed(bool of_keys) {
    return {ptx::shared_base() + (of_keys ? C.shared().key_pairs : C.shared().query_pairs)};
  }

  template <class Visit>
  static SB_INLINE void for_each(const Params& p, Visit visit) {
    for (u32 item = blockIdx.x; item < p.items.count; item += gridDim.x) {
      const Items::Place place = p.items.at(item);
      const recurrent::TokenTile chunk = recurrent::find_tile(p.operands.sequences, place.outer, chunk_tokens);
      if (chunk.length > 0) visit(ChunkItem{p, chunk, place.outer, place.head});
    }
  }

  template <class Visit>
  SB_INLINE void for_each_head(Visit visit) const {
#pragma unroll 1
    for (int head = key_head * p.operands.ratio; head < (key_head + 1) * p.operands.ratio; ++head) visit(head);
  }

  /// Stores the warp's rows of a tile of `view`, where `piece(row, offset in the tile)` gives 16 bytes.
  template <core::TileShape Shape, class Source>
  SB_INLINE void store_rows(const View4& view, int head, int column, int warp, Source piece) const {
    constexpr int pieces = Shape.row_bytes() / 16;
    constexpr int pass_rows = core::warp_threads / pieces;
    const int first = warp * core::warp_rows + core::lane_index() / pieces;
    const int byte = core::lane_index() % pieces * 16;
    u8* to =
        recurrent::at(view, chunk.span.batch, chunk.span.first + chunk.start + first, head, 2) + (2 * column + byte);
#pragma unroll
    for (int i = 0; i < core::warp_rows; i += pass_rows, to += view.stride[1] * 2 * pass_rows) {
      const Piece value = piece(first + i, core::offset_in<Shape>(first + i, byte));
      if (first + i < chunk.length) ptx::store_u32x4(to, value.words);
    }
  }

  SB_INLINE void store_gates(int head, int token, Gates gradients) const {
    const i64 row = p.operands.sequences.first_row(chunk.span) + chunk.start + token;
    if (token < chunk.length) p.d_gates[row * p.operands.heads() + head] = gradients;
  }

  /// A warpgroup's part of the gradients of padding.
  SB_INLINE void store_zeros(bool of_keys, int warp) const {
    const auto zeros = [](int /*row*/, u32 /*offset*/) { return Piece(); };
    store_rows<C.key_tile()>(of_keys ? p.dk : p.dq, key_head, 0, warp, zeros);
    for_each_head([&](int head) {
      if (of_keys) return store_gates(head, warp * core::warp_threads + core::lane_index(), {});
#pragma unroll 1
      for (int slice = 0; slice < p.slices(); ++slice) store_rows<square>(p.dv, head, slice * slice_rows, warp, zeros);
    });
  }
};

}  // namespace samebits::ops::gdn::backward
