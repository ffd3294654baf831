// The CPU back end: the specification of the convolution, one channel at a time.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "common/activate.h"
#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/conv/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::conv {
namespace {

/// A task has this many channels, and so reads whole cache lines of each token.
constexpr i64 task_channels = 64;

/// One channel of one sequence. The state is moved as bits, so that a NaN keeps its payload as it does on a GPU.
class Channel {
 public:
  Channel(const Params& p, const recurrent::Span& span, i64 channel) : p_(p), channel_(channel) {
    for (int i = 0; i < width(); ++i) {
      weights_[i] = cpu::load(p.weight.data, p.weight.dtype, channel * p.weight.stride[0] + i * p.weight.stride[1]);
    }
    bias_ = p.bias ? cpu::load(p.bias, channel) : 0;
    if (!span.has_state) return;
    for (int i = 0; i < history(); ++i) push(recurrent::at(p.sequences.state, span.slot, channel, i, size()));
  }

  /// Takes the next input.
  void push(const u8* element) {
    std::shift_left(codes_.begin(), codes_.end(), 1);
    std::shift_left(values_.begin(), values_.end(), 1);
    size() == 2 ? std::memcpy(&codes_.back(), element, 2) : std::memcpy(&codes_.back(), element, 4);
    values_.back() = cpu::load(element, p_.x.dtype, 0);
  }

  [[nodiscard]] float output() const {
    float sum = bias_;
    for (int i = 0; i < width(); ++i) sum = __builtin_fmaf(weights_[i], values_[max_width - width() + i], sum);
    return p_.activation.kind == ActivationKind::silu ? activate<ActivationKind::silu>(p_.activation, sum) : sum;
  }

  void save(u8* slot, const View4& view) const {
    for (int i = 0; i < history(); ++i) {
      std::memcpy(slot + (channel_ * view.stride[1] + i * view.stride[2]) * size(), &codes_[max_width - history() + i],
                  size());
    }
  }

 private:
  [[nodiscard]] int size() const { return size_of(p_.x.dtype); }
  [[nodiscard]] int width() const { return static_cast<int>(p_.weight.shape[1]); }
  [[nodiscard]] int history() const { return static_cast<int>(p_.sequences.state.shape[2]); }

  const Params& p_;
  i64 channel_;
  float bias_;
  std::array<float, max_width> weights_ = {};
  std::array<float, max_width> values_ = {};  // the newest comes last
  std::array<u32, max_width> codes_ = {};
};

void run_task(const Params& p, const recurrent::Span& span, i64 first, i64 count) {
  const recurrent::Sequences& sequences = p.sequences;
  const int size = size_of(p.x.dtype);
  std::vector<Channel> channels;
  for (i64 c = 0; c < count && !span.padding(); ++c) channels.emplace_back(p, span, first + c);
  const auto save = [&](u8* slot, const View4& view) {
    for (const Channel& channel : channels) channel.save(slot, view);
  };
  for (int token = 0; token < span.length; ++token) {
    cpu::allow_interrupt();
    const u8* x = recurrent::at(p.x, span.batch, span.first + token, first, size);
    u8* out = recurrent::at(p.out, span.batch, span.first + token, first, size);
    for (i64 c = 0; c < count; ++c) {
      if (!span.padding()) channels[c].push(x + c * p.x.stride[2] * size);
      cpu::store(out, p.out.dtype, c * p.out.stride[2], span.padding() ? 0 : channels[c].output());
    }
    if (u8* snapshot = span.padding() ? nullptr : sequences.snapshot(span.sequence, token, size))
      save(snapshot, sequences.snapshots);
  }
  if (sequences.update_state && !span.padding())
    save(recurrent::at(sequences.state, span.slot, 0, 0, size), sequences.state);
}

}  // namespace

void run_cpu(const Params& params) {
  recurrent::check_on_host(params.sequences);
  const i64 channels = params.x.shape[2];
  const i64 slices = ceil_div(channels, task_channels);
  cpu::parallel_for(params.sequences.spans() * slices, [&](i64 task) {
    const recurrent::Span span = params.sequences.span(static_cast<int>(task / slices));
    const i64 first = task % slices * task_channels;
    if (span.length > 0) run_task(params, span, first, lesser(task_channels, channels - first));
  });
}

}  // namespace samebits::ops::conv
