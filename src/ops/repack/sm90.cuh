// A tile passes through shared memory, so that a warp reads along whichever axis is denser and still writes rows.
#pragma once

#include "device/ptx/grid.cuh"
#include "ops/repack/config.h"

namespace samebits::ops::repack {

/// Where a tile starts in both tensors, in elements, and how much of it lies inside them.
struct Tile {
  i64 from, to;
  int rows, columns;
};

SB_INLINE Tile tile_at(const Params& params, i64 index) {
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

template <class Element>
SB_INLINE void copy(const Params& params) {
  constexpr int per_word = 4 / sizeof(Element);
  constexpr int row_words = tile / per_word;
  __shared__ u32 staged[tile][row_words + 1];  // the odd pitch spreads a column over all banks

  constexpr int per_thread = tile * tile / threads;
  const int thread = static_cast<int>(threadIdx.x);
  const auto line_of = [&](int i) { return thread / tile + i * (threads / tile); };
  const auto row_of = [&](int i) { return params.read_along_rows ? line_of(i) : thread % tile; };
  const auto column_of = [&](int i) { return params.read_along_rows ? thread % tile : line_of(i); };

  for (i64 index = blockIdx.x; index < params.tiles(); index += gridDim.x) {
    const Tile at = tile_at(params, index);
    const Element* from = static_cast<const Element*>(params.from.data) + at.from;
    Element* to = static_cast<Element*>(params.to.data) + at.to;

    // All of a thread's loads are in flight before it stages the first.
    Element held[per_thread];
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const bool inside = row_of(i) < at.rows && column_of(i) < at.columns;
      held[i] = inside ? from[row_of(i) * params.from.stride[2] + column_of(i) * params.from.stride[3]] : Element{0};
    }
#pragma unroll
    for (int i = 0; i < per_thread; ++i) reinterpret_cast<Element*>(staged[row_of(i)])[column_of(i)] = held[i];
    __syncthreads();

    // A row's last word may reach into its padding.
#pragma unroll
    for (int first = 0; first < tile * row_words; first += threads) {
      const int row = (first + thread) / row_words;
      const int word = thread % row_words;
      if (row < at.rows && word * per_word < at.columns) {
        reinterpret_cast<u32*>(to + row * params.to.stride[2])[word] = staged[row][word];
      }
    }
    __syncthreads();
  }
}

template <Config C>
__global__ void __launch_bounds__(threads, 4) kernel(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  if constexpr (C.element_bytes == 1) copy<u8>(params);
  if constexpr (C.element_bytes == 2) copy<u16>(params);
  if constexpr (C.element_bytes == 4) copy<u32>(params);
}

}  // namespace samebits::ops::repack
