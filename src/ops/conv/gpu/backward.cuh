// The convolution's backward pass. A thread takes its channels through a tile of rows, one sequence's part after
// another. It recomputes the activation's input, and runs W − 1 tokens past the tile for the last of its dx.
#pragma once

#include "device/ptx/global.cuh"
#include "ops/conv/common/backward.h"
#include "ops/recurrent/packed.cuh"
#include "ops/recurrent/search.cuh"

namespace samebits::ops::conv {

template <BackwardConfig C>
class BackwardTile {
 public:
  SB_INLINE BackwardTile(const Backward& p, int channel) : p_(p), f_(p.forward), channel_(channel) {
#pragma unroll
    for (int c = 0; c < channels; ++c) {
      bias_[c] = Scalar::load(f_.bias, channel + c).value(f_.bias.dtype);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        const i64 index = (channel + c) * f_.weight.stride[0] + i * f_.weight.stride[1];
        weights_[i][c] = Scalar::load(f_.weight.data, f_.weight.dtype, index).value(f_.weight.dtype);
      }
    }
  }

  /// `index` is the span that holds the tile's first row.
  SB_INLINE void run(int tile, int index) {
    const recurrent::Sequences& sequences = f_.sequences;
    const int begin = tile * Backward::tile_rows;
#pragma unroll 1
    for (; index < sequences.spans(); ++index) {
      const recurrent::Span span = sequences.span(index);
      const int first = begin - sequences.first_row(span);
      const int start = greater(first, 0);
      const int end = lesser(first + Backward::tile_rows, span.length);
      if (first + Backward::tile_rows <= 0) break;
      if (start < end) span.padding() ? write_zeros(span, start, end) : walk(span, start, end);
    }
#pragma unroll
    for (int i = 0; i <= width; ++i) {
      if (i == p_.totals.vectors) break;
      recurrent::Packed<DType::f32, channels>::of([&](int c) {
        return sums_[i][c];
      }).store(p_.totals.of(tile, i) + channel_);
    }
  }

 private:
  static constexpr int channels = C.channels;
  static constexpr int width = C.width;
  static constexpr int size = size_of(C.x);
  static constexpr int batch = C.batch;  // tokens that load while as many others are used

  using Run = recurrent::Packed<C.x, channels>;
  using Scalar = recurrent::Scalar;

  /// Steps through the tokens of one array.
  struct Cursor {
    u8* address;
    i64 step;

    SB_INLINE u8* next() {
      address += step;
      return address - step;
    }
  };

  [[nodiscard]] SB_INLINE Cursor cursor(const View4& view, const recurrent::Span& span, int token) const {
    return {recurrent::at(view, span.batch, span.first + token, channel_, size), view.stride[1] * size};
  }

  SB_INLINE void write_zeros(const recurrent::Span& span, int start, int end) const {
    Cursor dx = cursor(p_.dx, span, start);
#pragma unroll 1
    for (int token = start; token < end; ++token) Run().store(dx.next());
  }

  /// A negative `token` lies in the state.
  [[nodiscard]] SB_INLINE Run input(const recurrent::Span& span, int token) const {
    const View4& state = f_.sequences.state;
    if (token >= 0) return Run::load(cursor(f_.x, span, token).address);
    if (!span.has_state) return {};
    return Run::of_codes([&](int c) {
      const u8* element = recurrent::at(state, span.slot, channel_ + c, state.shape[2] + token, size);
      return recurrent::Packed<C.x, 1>::load(element).words[0];
    });
  }

  /// Takes one token, and returns dx of the token W − 1 before it. Only an `owned` one adds to the tile's sums, and
  /// one that isn't `real` lies past the sequence's end.
  SB_INLINE Run advance(const Run& x, const Run& grad, bool owned, bool real) {
    return Run::of([&](int c) {
      float z = bias_[c];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        inputs_[i][c] = i + 1 < width ? inputs_[(i + 1) % width][c] : x[c];
        z = __fmaf_rn(weights_[i][c], inputs_[i][c], z);
      }
      const float dz = !real ? 0 : C.silu ? grad[c] * silu_slope(z * f_.activation.slope) : grad[c];
      float dx = 0;
#pragma unroll
      for (int i = 0; i < width; ++i) {
        slopes_[i][c] = i + 1 < width ? slopes_[(i + 1) % width][c] : dz;
        dx = __fmaf_rn(weights_[width - 1 - i][c], slopes_[i][c], dx);
        if (owned) sums_[i][c] = __fmaf_rn(dz, inputs_[i][c], sums_[i][c]);
      }
      if (owned) sums_[width][c] += dz;
      return dx;
    });
  }

  /// Tokens `start` up to `end` of a sequence.
  SB_INLINE void walk(const recurrent::Span& span, int start, int end) {
    Cursor x = cursor(f_.x, span, start);
    Cursor grad = cursor(f_.out, span, start);
    Cursor dx = cursor(p_.dx, span, start);
    dx.address -= (width - 1) * dx.step;
    struct Batch {
      Run x[batch];
      Run grad[batch];
    } next;
    // Only the last batch or two of a walk can reach past the sequence.
    const auto load_next = [&](int first) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i >= lesser(span.length, end + width - 1)) break;
        if (C.ahead > 0 && first + i + C.ahead < end) {
          ptx::prefetch_to_l2(x.address + C.ahead * x.step);
          ptx::prefetch_to_l2(grad.address + C.ahead * grad.step);
        }
        next.x[i] = Run::load(x.next());
        next.grad[i] = Run::load(grad.next());
      }
    };
    load_next(start);
#pragma unroll
    for (int i = 1; i < width; ++i) {
      const Run before = input(span, start - width + i);
#pragma unroll
      for (int c = 0; c < channels; ++c) inputs_[i][c] = before[c];
    }

    const auto take_batch = [&](int first, bool whole) {
      const Batch current = next;
      load_next(first + batch);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int token = first + i;
        const Run result = advance(current.x[i], current.grad[i], whole || token < end, whole || token < span.length);
        u8* to = dx.next();
        if ((i >= width - 1 || token >= start + width - 1) && (whole || token < end + width - 1)) result.store(to);
      }
    };
    int token = start;
#pragma unroll 1
    for (; token + batch <= end; token += batch) take_batch(token, true);
#pragma unroll 1
    for (; token < end + width - 1; token += batch) take_batch(token, false);
  }

  const Backward& p_;
  const Params& f_;
  int channel_;
  float bias_[channels];
  float weights_[width][channels];
  float inputs_[width][channels] = {};  // the last W of x, oldest first
  float slopes_[width][channels] = {};  // and of dz
  float sums_[width + 1][channels] = {};
};

template <BackwardConfig C>
__global__ void __launch_bounds__(threads, C.blocks) causal_conv1d_backward(const __grid_constant__ Backward p) {
  const Params& f = p.forward;
  ptx::pdl_wait_and_launch_dependents();
  for (u32 item = blockIdx.x; item < f.items; item += gridDim.x) {
    const int tile = f.slices.quotient(static_cast<int>(item));
    const int channel =
        (f.slices.remainder(static_cast<int>(item)) * threads + static_cast<int>(threadIdx.x)) * C.channels;
    const int span = recurrent::find_span(f.sequences, tile * Backward::tile_rows);
    if (channel < p.totals.length) BackwardTile<C>(p, channel).run(tile, span);
  }
}

}  // namespace samebits::ops::conv
