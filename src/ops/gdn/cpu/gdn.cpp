// The CPU back end's tasks, and `gdn_decode`, which follows the specification bit for bit.
#include <array>
#include <cstring>
#include <vector>

#include "cpu/formats.h"
#include "cpu/machine.h"
#include "cpu/threads.h"
#include "ops/gdn/cpu/head.h"
#include "ops/gdn/cpu/step.h"
#include "ops/gdn/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::gdn {
namespace {

using Row = std::array<float, 256>;

void best_step(const Step& token, float* state, float* out) {
#ifdef __x86_64__
  if (cpu::has_avx2()) return step_avx2(token, state, out);
#endif
  step_portable(token, state, out);
}

/// Takes the state through a span that is not padding, a token at a time.
class Decoder {
 public:
  explicit Decoder(const Head& head) : head_(head), o_(head.o), span_(head.span), type_(o_.sequences.state.dtype) {
    const int terms = o_.key_dim() / strands;
    for (int c = 0; c < o_.key_dim(); ++c) columns_[c] = column_of(type_, c / terms, c % terms);
  }

  void run() {
    const recurrent::Sequences& sequences = o_.sequences;
    state_.resize(static_cast<std::size_t>(o_.value_dim()) * o_.key_dim());
    u8* slot = recurrent::at(sequences.state, span_.slot, 0, 0, size_of(type_));
    if (span_.has_state) {
      for_each_entry(sequences.state, [&](float& entry, i64 index) { entry = cpu::load(slot, type_, index); });
    }
    for (int token = 0; token < span_.length; ++token) {
      cpu::allow_interrupt();
      advance(token);
      if (u8* snapshot = sequences.snapshot(span_.sequence, token, size_of(type_))) save(snapshot, sequences.snapshots);
    }
    if (sequences.update_state) save(slot, sequences.state);
  }

 private:
  /// Calls `visit(entry, its index in a slot that has the strides of view)`.
  template <class Visit>
  void for_each_entry(const View4& view, Visit visit) {
    for (i64 row = 0; row < o_.value_dim(); ++row) {
      float* entries = &state_[(row - row % group_rows) * o_.key_dim() + row % group_rows];
      const i64 first = head_.index * view.stride[1] + row * view.stride[2];
      for (i64 c = 0; c < o_.key_dim(); ++c) visit(entries[c * group_rows], first + columns_[c]);
    }
  }

  void save(u8* slot, const View4& view) {
    for_each_entry(view, [&](float entry, i64 index) { cpu::store(slot, type_, index, entry); });
  }

  [[nodiscard]] Row normalized(const View4& view, int token, float scale) const {
    const u8* from = head_.key_row(view, token);
    Row x = {};
    for (int c = 0; c < o_.key_dim(); ++c) x[c] = cpu::load(from, view.dtype, columns_[c]);
    const auto squares = [&] {
      return sum_over_keys(o_.key_dim(), x.data(), [&](int c) { return cpu::splat(x[c]); })[0];
    };
    const float factor = (o_.l2norm ? inverse_norm(squares()) : 1.0F) * scale;
    for (float& value : x) value *= factor;
    return x;
  }

  void advance(int token) {
    const Row k = normalized(o_.k, token, 1);
    const Row q = normalized(o_.q, token, o_.scale);
    const auto [log_decay, beta] = head_.gates(token);
    const float decay = elementary::exp(log_decay);
    const u8* v = head_.row(o_.v, token);
    Row beta_v = {};
    for (int row = 0; row < o_.value_dim(); ++row) beta_v[row] = beta * cpu::load(v, o_.v.dtype, row);
    Row out = {};
    best_step(
        {o_.key_dim(), o_.value_dim(), k.data(), q.data(), beta_v.data(), decay, -beta * decay, type_ == DType::bf16},
        state_.data(), out.data());
    u8* to = head_.row(o_.out, token);
    for (int row = 0; row < o_.value_dim(); ++row) cpu::store(to, o_.out.dtype, row, out[row]);
  }

  const Head& head_;
  const Operands& o_;
  recurrent::Span span_;
  DType type_;
  std::array<int, 256> columns_ = {};
  std::vector<float> state_;
};

}  // namespace

void step_portable(const Step& token, float* state, float* out) { step(token, state, out); }

void run_cpu(const Problem& problem) {
  if (problem.empty()) return;
  const Operands& operands = problem.operands;
  recurrent::check_on_host(operands.sequences);
  const int heads = operands.heads();
  cpu::parallel_for(i64{operands.sequences.spans()} * heads, [&](i64 task) {
    const recurrent::Span span = operands.sequences.span(static_cast<int>(task / heads));
    const Head head = {operands, span, static_cast<int>(task % heads)};
    if (span.padding()) {
      const i64 bytes = i64{operands.value_dim()} * size_of(operands.out.dtype);
      for (int token = 0; token < span.length; ++token) std::memset(head.row(operands.out, token), 0, bytes);
    } else if (span.length > 0) {
      problem.form == Form::decode ? Decoder(head).run() : prefill(head);
    }
  });
}

}  // namespace samebits::ops::gdn
