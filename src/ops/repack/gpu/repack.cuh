// A tile passes through shared memory, so that a warp reads along whichever axis is denser and still writes rows.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/repack/gpu/config.h"

namespace samebits::ops::repack {

/// Where a tile starts in both tensors, in elements, and how much of it lies inside them.
struct TileBounds {
  i64 from, to;
  int rows, columns;
};

SB_INLINE TileBounds tile_at(const Params& params, i64 index) {
  const i64* shape = params.to.shape;
  const i64 column = index % params.tiles_along(3) * tile;
  index /= params.tiles_along(3);
  const i64 row = index % params.tiles_along(2) * tile;
  index /= params.tiles_along(2);
  const auto offset = [&](const i64* stride) {
    return index / shape[1] * stride[0] + index % shape[1] * stride[1] + row * stride[2] + column * stride[3];
  };
  return {offset(params.from.stride), offset(params.to.stride), static_cast<int>(lesser<i64>(shape[2] - row, tile)),
          static_cast<int>(lesser<i64>(shape[3] - column, tile))};
}

/// A tile in shared memory. The odd pitch spreads a column over all banks.
template <class Element>
struct Staged {
  static constexpr int per_word = 4 / sizeof(Element);
  static constexpr int row_words = tile / per_word;
  u32 words[tile][row_words + 1];
};

/// A line is a row or a column, whichever is denser in the source. A thread reads one place in every fourth line.
template <class Element>
SB_INLINE void stage(const Params& params, const TileBounds& at, Staged<Element>& staged) {
  constexpr int line_step = threads / tile;
  const int first_line = static_cast<int>(threadIdx.x) / tile;
  const int place = static_cast<int>(threadIdx.x) % tile;
  const bool by_row = params.read_along_rows;
  if (place >= (by_row ? at.columns : at.rows)) return;
  const int lines = by_row ? at.rows : at.columns;
  const i64 line_stride = params.from.stride[by_row ? 2 : 3];
  const Element* from = static_cast<const Element*>(params.from.data) + at.from + first_line * line_stride +
                        place * params.from.stride[by_row ? 3 : 2];

  // All the loads are in flight before the first is needed.
  Element held[tile / line_step];
#pragma unroll
  for (int i = 0; i < tile / line_step; ++i, from += line_step * line_stride) {
    held[i] = first_line + i * line_step < lines ? *from : Element{0};
  }
#pragma unroll
  for (int i = 0; i < tile / line_step; ++i) {
    const int line = first_line + i * line_step;
    reinterpret_cast<Element*>(staged.words[by_row ? line : place])[by_row ? place : line] = held[i];
  }
}

/// A row's last word may reach into its padding, which means nothing.
template <class Element>
SB_INLINE void write_rows(const Params& params, const TileBounds& at, const Staged<Element>& staged) {
  constexpr int row_words = Staged<Element>::row_words;
  const int word = static_cast<int>(threadIdx.x) % row_words;
  if (word * Staged<Element>::per_word >= at.columns) return;
  Element* to = static_cast<Element*>(params.to.data) + at.to;
  for (int row = static_cast<int>(threadIdx.x) / row_words; row < at.rows; row += threads / row_words) {
    reinterpret_cast<u32*>(to + row * params.to.stride[2])[word] = staged.words[row][word];
  }
}

template <class Element>
SB_INLINE void copy(const Params& params) {
  __shared__ Staged<Element> staged;
  for (i64 index = blockIdx.x; index < params.tiles(); index += gridDim.x) {
    const TileBounds at = tile_at(params, index);
    stage(params, at, staged);
    __syncthreads();
    write_rows(params, at, staged);
    __syncthreads();
  }
}

template <Config C>
__global__ void __launch_bounds__(threads, ptx::any_occupancy) repack(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  if constexpr (C.element_bytes == 1) copy<u8>(params);
  if constexpr (C.element_bytes == 2) copy<u16>(params);
  if constexpr (C.element_bytes == 4) copy<u32>(params);
}

}  // namespace samebits::ops::repack
