// The causal convolution, for any lengths. Only the thread that has a sequence's first tile touches its state: it reads
// the old one before it writes the new one, so no thread waits for another.
#pragma once

#include "common/activate.h"
#include "device/ptx/global.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/conv/common/config.h"
#include "ops/recurrent/packed.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::conv {

template <Config C>
struct Convolver {
  static constexpr int channels = C.channels();
  static constexpr int size = size_of(C.x);
  static constexpr int batch = C.batch();
  static constexpr int group = lesser(batch, 4);  // tokens with no branch between them. The last few go one by one

  using Run = recurrent::Packed<C.x, channels>;
  using History = Run[C.history];

  const Params& p;
  recurrent::TokenTile tile;
  int channel;

  /// The address of the tile's first token.
  [[nodiscard]] SB_INLINE u8* start_of(const View4& view) const {
    return recurrent::at(view, tile.span.batch, tile.span.first + tile.start, channel, size);
  }

  /// Reads the thread's part of a matrix `[C, Steps]`, which is contiguous or else has a `step` in elements.
  template <bool Contiguous, DType Type, int Steps>
  static SB_INLINE void load_steps(recurrent::Packed<Type, channels> (&runs)[Steps], const u8* from, i64 step) {
    using Part = recurrent::Packed<Type, channels>;
    if constexpr (Contiguous) {
      const auto all = recurrent::Packed<Type, channels * Steps>::load(from);
#pragma unroll
      for (int i = 0; i < Steps; ++i) runs[i] = Part::of_codes([&](int c) { return all.code(c * Steps + i); });
    } else {
#pragma unroll
      for (int i = 0; i < Steps; ++i) runs[i] = Part::load(from + i * step * size_of(Type));
    }
  }

  SB_INLINE void store(const History& history, u8* slot, const View4& view) const {
    u8* to = slot + channel * view.stride[1] * size;
    if constexpr (C.layout == Layout::adjacent_steps) {
      const auto code = [&](int i) { return history[i % C.history].code(i / C.history); };
      recurrent::Packed<C.x, channels * C.history>::of_codes(code).store(to);
    } else {
#pragma unroll
      for (int i = 0; i < C.history; ++i) history[i].store(to + i * view.stride[2] * size);
    }
  }

  /// The inputs before the tile.
  SB_INLINE void load(History& history) const {
    const View4& state = p.sequences.state;
    if (tile.start > 0) {
      load_steps<false>(history, start_of(p.x) - C.history * p.x.stride[1] * size, p.x.stride[1]);
    } else if (tile.span.has_state) {
      load_steps<C.layout == Layout::adjacent_steps>(history, recurrent::at(state, tile.span.slot, channel, 0, size),
                                                     state.stride[2]);
    }
  }

  /// Moves the state through the steps that have snapshots, and then through the last few, which decide what it keeps.
  SB_INLINE void roll(History& history) const {
    const recurrent::Sequences& sequences = p.sequences;
    const u8* x = start_of(p.x);
#pragma unroll 1
    for (int step = 0; step < tile.span.length; ++step) {
      if (step >= sequences.snapshot_steps) step = greater(step, tile.span.length - C.history);
#pragma unroll
      for (int i = 1; i < C.history; ++i) history[i - 1] = history[i];
      history[C.history - 1] = Run::load(x + step * p.x.stride[1] * size);
      if (u8* snapshot = sequences.snapshot(tile.span.sequence, step, size))
        store(history, snapshot, sequences.snapshots);
    }
    if (sequences.update_state)
      store(history, recurrent::at(sequences.state, tile.span.slot, 0, 0, size), sequences.state);
  }

  SB_INLINE void convolve() const {
    const u8* from = start_of(p.x);
    Run next[batch];
    const auto load_next = [&](int count) {
#pragma unroll
      for (int i = 0; i < batch; ++i, from += p.x.stride[1] * size) {
        if (i % group == 0 && i + group > count) return;
        next[i] = Run::load(from);
      }
    };
    load_next(tile.length);
    recurrent::Packed<C.weight, channels> weights[C.width];
    load_steps<C.layout != Layout::any>(weights, recurrent::at(p.weight, channel, 0, 0, size_of(C.weight)),
                                        p.weight.stride[1]);
    History history;
    load(history);

    float bias[channels] = {};
    if (p.bias) [[unlikely]] {
#pragma unroll
      for (int c = 0; c < channels; ++c) bias[c] = recurrent::Scalar::load(p.bias, channel + c).value(p.bias.dtype);
    }
    float window[C.width][channels];
#pragma unroll
    for (int c = 0; c < channels; ++c) {
#pragma unroll
      for (int i = 1; i < C.width; ++i) window[i][c] = history[C.history - C.width + i][c];
    }
    if (tile.start == 0) roll(history);

    u8* to = start_of(p.out);
    const auto emit = [&](const Run& input) {
      Run::of([&](int c) {
        float sum = bias[c];
#pragma unroll
        for (int i = 0; i < C.width; ++i) {
          window[i][c] = i + 1 < C.width ? window[(i + 1) % C.width][c] : input[c];
          sum = __fmaf_rn(weights[i][c], window[i][c], sum);
        }
        return C.silu ? activate<ActivationKind::silu>(p.activation, sum) : sum;
      }).store(to);
      to += p.out.stride[1] * size;
    };
    int left = tile.length;
#pragma unroll 1
    do {
      Run inputs[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) inputs[i] = next[i];
      load_next(left - batch);
#pragma unroll
      for (int first = 0; first < batch && left >= group; first += group, left -= group) {
#pragma unroll
        for (int i = first; i < first + group; ++i) emit(inputs[i]);
      }
    } while (left >= group);
#pragma unroll 1
    for (; group > 1 && left > 0; --left, from += p.x.stride[1] * size) emit(Run::load(from));
  }

  /// One warp asks L2 for the inputs and the state of a block whose first channel is `channel`.
  SB_INLINE void prefetch() const {
    constexpr int line_channels = 128 / size;
    constexpr int lines = threads * channels / line_channels;
    const int lane = core::lane_index();
    const int own = channel + lane % lines * line_channels;
    if (tile.length == 0 || tile.span.padding() || own >= p.x.shape[2]) return;
    const u8* x = recurrent::at(p.x, tile.span.batch, tile.span.first + tile.start, own, size);
#pragma unroll 1
    for (int token = lane / lines; token < tile.length; token += core::warp_threads / lines) {
      ptx::prefetch_to_l2(x + token * p.x.stride[1] * size);
    }
    if (tile.start > 0 || !tile.span.has_state) return;
    const u8* state = recurrent::at(p.sequences.state, tile.span.slot, own, 0, size);
    const i64 step = C.layout == Layout::adjacent_steps ? 128 : p.sequences.state.stride[2] * size;
#pragma unroll 1
    for (int i = lane / lines; i < C.history; i += core::warp_threads / lines) ptx::prefetch_to_l2(state + i * step);
  }

  SB_INLINE void write_zeros() const {
#pragma unroll 1
    for (int token = 0; token < tile.length; ++token) Run().store(start_of(p.out) + token * p.out.stride[1] * size);
  }
};

template <Config C>
__global__ void __launch_bounds__(threads, C.blocks_per_sm()) causal_conv1d(const __grid_constant__ Params p) {
  constexpr int block_channels = threads * C.channels();
  const int channels = ptx::narrow(p.x.shape[2]);
  const auto body_of = [&](u32 item, int first_channel) -> Convolver<C> {
    return {p, recurrent::find_tile(p.sequences, p.slices.quotient(static_cast<int>(item)), tile_tokens),
            p.slices.remainder(static_cast<int>(item)) * block_channels + first_channel};
  };
  // A brief block loads once and ends, so each prefetches for a later one, and the first ones for themselves while the
  // previous kernel drains. That may still be writing the indices, but a wrong one only wastes the prefetch.
  if (C.brief && core::warp_index() == 2 && blockIdx.x < p.resident) body_of(blockIdx.x, 0).prefetch();
  ptx::pdl_wait_and_launch_dependents();
  for (u32 item = blockIdx.x; item < p.items; item += gridDim.x) {
    if (C.brief && core::warp_index() == 1 && item + p.resident / 2 < p.items)
      body_of(item + p.resident / 2, 0).prefetch();
    const Convolver<C> body = body_of(item, static_cast<int>(threadIdx.x) * C.channels());
    if (body.tile.length == 0 || body.channel >= channels) continue;
    body.tile.span.padding() ? body.write_zeros() : body.convolve();
  }
}

}  // namespace samebits::ops::conv
