// The convolution's backward pass. A thread takes its channels through a tile of rows, one sequence's part after
// another. It recomputes the activation's input, and runs W − 1 tokens past the tile for the last of its dx. Its inputs
// come through a ring in shared memory that is its own, since registers could not keep enough loads in flight.
#pragma once

#include "device/ptx/approximate.cuh"
#include "device/ptx/copy_through_l1.cuh"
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
  static constexpr int batch = 4;  // tokens in a stage of the ring
  static constexpr int stages = C.stages;

  using Run = recurrent::Packed<C.x, channels>;
  using Scalar = recurrent::Scalar;

  [[nodiscard]] SB_INLINE u8* address(const View4& view, const recurrent::Span& span, int token) const {
    return recurrent::at(view, span.batch, span.first, channel_, size) + token * view.stride[1] * size;
  }

  /// The special-function unit takes a third of the instructions that the forward pass's sigmoid does.
  static SB_INLINE float silu_slope(float z) {
    const float s = ptx::reciprocal(1 + ptx::exp2(z * -1.442695F));
    return __fmaf_rn(z, __fmaf_rn(-s, s, s), s);
  }

  SB_INLINE void write_zeros(const recurrent::Span& span, int start, int end) const {
#pragma unroll 1
    for (int token = start; token < end; ++token) Run().store(address(p_.dx, span, token));
  }

  /// A negative `token` lies in the state.
  [[nodiscard]] SB_INLINE Run input(const recurrent::Span& span, int token) const {
    const View4& state = f_.sequences.state;
    if (token >= 0) return Run::load(address(f_.x, span, token));
    if (!span.has_state) return {};
    return Run::of_codes([&](int c) {
      const u8* element = recurrent::at(state, span.slot, channel_ + c, state.shape[2] + token, size);
      return recurrent::Packed<C.x, 1>::load(element).words[0];
    });
  }

  /// Takes one token, and returns dx of the token W − 1 before it. Only an `owned` one adds to the tile's sums.
  SB_INLINE Run advance(const Run& x, const Run& grad, bool owned) {
    return Run::of([&](int c) {
      float z = bias_[c];
#pragma unroll
      for (int i = 0; i < width; ++i) {
        inputs_[i][c] = i + 1 < width ? inputs_[(i + 1) % width][c] : x[c];
        z = __fmaf_rn(weights_[i][c], inputs_[i][c], z);
      }
      const float slope = C.silu ? silu_slope(z * f_.activation.slope) : 1;
      const float dz = grad[c] * slope;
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

  /// The thread's place for a token of x (0) or of the gradient (1).
  static SB_INLINE Run& staged(int stage, int token, int array) {
    alignas(Run) __shared__ u8 ring[stages][batch][2][threads][sizeof(Run)];
    return *reinterpret_cast<Run*>(ring[stage][token][array][threadIdx.x]);
  }

  /// Starts a copy, or else writes zeros. cp.async can't move 2 bytes.
  static SB_INLINE void fetch(Run& to, const u8* from, bool valid) {
    if constexpr (Run::bytes == 2) {
      to = valid ? Run::load(from) : Run();
    } else {
      ptx::cp_async_or_zero<Run::bytes>(static_cast<u32>(__cvta_generic_to_shared(&to)), from, valid);
    }
  }

  /// Tokens `start` up to `end` of a sequence. Those past the sequence's end are zeros.
  SB_INLINE void walk(const recurrent::Span& span, int start, int end) {
    const u8* x = address(f_.x, span, start);
    const u8* grad = address(f_.out, span, start);
    int unread = lesser(span.length, end + width - 1) - start;
    const auto fill = [&](int stage) {
#pragma unroll
      for (int i = 0; i < batch; ++i, x += f_.x.stride[1] * size, grad += f_.out.stride[1] * size) {
        fetch(staged(stage, i, 0), x, i < unread);
        fetch(staged(stage, i, 1), grad, i < unread);
      }
      unread -= batch;
      ptx::cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) fill(stage);
#pragma unroll
    for (int i = 1; i < width; ++i) {
      const Run before = input(span, start - width + i);
#pragma unroll
      for (int c = 0; c < channels; ++c) inputs_[i][c] = before[c];
    }

    u8* dx = address(p_.dx, span, start - width + 1);
    int stage = 0;
    const auto take_batch = [&](int first, bool whole) {
      ptx::cp_async_wait<stages - 1>();
#pragma unroll
      for (int i = 0; i < batch; ++i, dx += p_.dx.stride[1] * size) {
        const int token = first + i;
        const Run result = advance(Run(staged(stage, i, 0)), Run(staged(stage, i, 1)), whole || token < end);
        if ((i >= width - 1 || first > start) && (whole || token < end + width - 1)) result.store(dx);
      }
      fill(stage);
      stage = stage + 1 < stages ? stage + 1 : 0;
    };
    int token = start;
#if __CUDA_ARCH__ < 1000  // for Blackwell, NVRTC 13.5 adds a third copy of the body if there are two loops
#pragma unroll 1
    for (; token + batch <= end; token += batch) take_batch(token, true);
#endif
#pragma unroll 1
    for (; token < end + width - 1; token += batch) take_batch(token, false);
    ptx::cp_async_wait_all();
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
__global__ void __launch_bounds__(threads, C.blocks_per_sm) causal_conv1d_backward(const __grid_constant__ Backward p) {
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
