// The causal convolution, for any lengths. Only the thread that has a sequence's first tile touches its state: it reads
// the old one before it writes the new one, so no thread waits for another.
#pragma once

#include "common/activate.h"
#include "ops/conv/config.h"
#include "ops/recurrent/packed.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::conv {

template <Config C>
struct Sm90 {
  static constexpr int channels = C.channels();
  static constexpr int size = size_of(C.x);
  static constexpr int batch = C.batch();

  using Run = recurrent::Packed<C.x, channels>;
  using History = Run[C.history];

  const Params& p;
  recurrent::Tile tile;
  int channel;

  /// Of the tile's first token.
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
        if (i < count) next[i] = Run::load(from);
      }
    };
    load_next(tile.length);
    History history;
    load(history);
    recurrent::Packed<C.weight, channels> weights[C.width];
    load_steps<C.layout != Layout::any>(weights, recurrent::at(p.weight, channel, 0, 0, size_of(C.weight)),
                                        p.weight.stride[1]);

    float bias[channels];
    float window[C.width][channels];
#pragma unroll
    for (int c = 0; c < channels; ++c) {
      bias[c] = recurrent::Scalar::load(p.bias, channel + c).value(p.bias.dtype);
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
#pragma unroll 1
    for (int left = tile.length; left > 0; left -= batch) {
      Run inputs[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) inputs[i] = next[i];
      load_next(left - batch);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (i == left) return;
        emit(inputs[i]);
      }
    }
  }

  SB_INLINE void write_zeros() const {
#pragma unroll 1
    for (int token = 0; token < tile.length; ++token) Run().store(start_of(p.out) + token * p.out.stride[1] * size);
  }
};

template <Config C>
__global__ void __launch_bounds__(threads, C.blocks_per_sm()) convolve(const __grid_constant__ Params p) {
  constexpr int block_channels = threads * C.channels();
  const int channels = static_cast<int>(p.x.shape[2]);
  core::follow_prior_grid();
  for (u32 item = blockIdx.x; item < p.items; item += gridDim.x) {
    const Sm90<C> body = {
        p, recurrent::find_tile(p.sequences, p.slices.quotient(static_cast<int>(item)), tile_tokens),
        p.slices.remainder(static_cast<int>(item)) * block_channels + static_cast<int>(threadIdx.x) * C.channels()};
    if (body.tile.length == 0 || body.channel >= channels) continue;
    body.tile.span.padding() ? body.write_zeros() : body.convolve();
  }
}

}  // namespace samebits::ops::conv
