// The CPU back end of `causal_conv1d_backward`, one channel at a time.
#include <vector>

#include "common/activate.h"
#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/conv/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::conv {
namespace {

using activation_steps::fused;

float silu_slope(float z) {
  const float s = activation_steps::sigmoid(z, 1);
  return fused(z, fused(-s, s, s), s);
}

class Channel {
 public:
  Channel(const Backward& p, int channel)
      : p_(p), f_(p.forward), channel_(channel), width_(static_cast<int>(f_.weight.shape[1])) {
    for (int i = 0; i < width_; ++i) weights_[i] = load(f_.weight, channel, i, 0);
    bias_ = f_.bias ? cpu::load(f_.bias, channel) : 0;
  }

  void run() {
    for (i64 tile = 0; tile < p_.totals.tiles; ++tile) {
      for (int i = 0; i < p_.totals.vectors; ++i) p_.totals.of(tile, i)[channel_] = 0;
    }
    for (int index = 0; index < f_.sequences.spans(); ++index) {
      const recurrent::Span span = f_.sequences.span(index);
      dz_.assign(span.length + width_ - 1, 0);
      if (!span.padding()) find_slopes(span);
      for (int t = 0; t < span.length; ++t) {
        float dx = 0;
        for (int i = width_ - 1; i >= 0 && !span.padding(); --i) dx = fused(weights_[i], dz_[t + width_ - 1 - i], dx);
        cpu::store(recurrent::at(p_.dx, span.batch, span.first + t, channel_, size_of(f_.x.dtype)), f_.x.dtype, 0, dx);
      }
    }
  }

 private:
  static float load(const View4& view, i64 i0, int i1, int i2) {
    return cpu::load(recurrent::at(view, i0, i1, i2, size_of(view.dtype)), view.dtype, 0);
  }

  /// A negative `token` lies in the state.
  [[nodiscard]] float input(const recurrent::Span& span, int token) const {
    const View4& state = f_.sequences.state;
    if (token >= 0) return load(f_.x, span.batch, span.first + token, channel_);
    return span.has_state ? load(state, span.slot, channel_, static_cast<int>(state.shape[2]) + token) : 0;
  }

  /// Fills `dz_`, and adds to the partial sums of the weights and the bias.
  void find_slopes(const recurrent::Span& span) {
    float window[max_width] = {};
    for (int i = 1; i < width_; ++i) window[i] = input(span, i - width_);
    for (int t = 0; t < span.length; ++t) {
      cpu::allow_interrupt();
      float z = bias_;
      for (int i = 0; i < width_; ++i) {
        window[i] = i + 1 < width_ ? window[i + 1] : input(span, t);
        z = fused(weights_[i], window[i], z);
      }
      dz_[t] = load(f_.out, span.batch, span.first + t, channel_);
      if (f_.activation.kind == ActivationKind::silu) dz_[t] *= silu_slope(z * f_.activation.slope);
      for (int i = 0; i < p_.totals.vectors; ++i) {
        float& sum = p_.totals.of((f_.sequences.first_row(span) + t) / p_.tile_rows, i)[channel_];
        sum = i < width_ ? fused(dz_[t], window[i], sum) : sum + dz_[t];
      }
    }
  }

  const Backward& p_;
  const Params& f_;
  int channel_;
  int width_;
  float bias_;
  float weights_[max_width] = {};
  std::vector<float> dz_;
};

}  // namespace

void run_cpu(const Backward& problem) {
  constexpr i64 task_channels = 64;  // so that no two tasks write one cache line
  recurrent::check_on_host(problem.forward.sequences);
  const i64 channels = problem.totals.length;
  cpu::parallel_for(ceil_div(channels, task_channels), [&](i64 task) {
    for (i64 c = task * task_channels; c < lesser((task + 1) * task_channels, channels); ++c) {
      Channel(problem, static_cast<int>(c)).run();
    }
  });
}

}  // namespace samebits::ops::conv
