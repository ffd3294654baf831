// The CPU back end of `gdn_backward`: the recurrence in reverse, token by token in FP32. Rows of the state don't meet,
// so it keeps every token's state for one row at a time.
#include <vector>

#include "cpu/formats.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "ops/gdn/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::gdn {
namespace {

/// `count` is a multiple of 16, and the order of the sum is the same for every vector width.
float dot(const float* x, const float* y, int count) {
  constexpr int chains = 16;
  cpu::Floats sums[chains / cpu::lanes] = {};
  for (int i = 0; i < count;) {
    for (cpu::Floats& sum : sums) {
      sum += cpu::load_lanes(x + i) * cpu::load_lanes(y + i);
      i += cpu::lanes;
    }
  }
  float total = 0;
  for (int i = 0; i < chains; ++i) total += sums[i / cpu::lanes][i % cpu::lanes];
  return total;
}

/// to = a · x + b · y
void combine(float* to, float a, const float* x, float b, const float* y, int count) {
  for (int i = 0; i < count; i += cpu::lanes) {
    cpu::store_lanes(to + i, a * cpu::load_lanes(x + i) + b * cpu::load_lanes(y + i));
  }
}

/// A vector of K for each token.
class Vectors {
 public:
  Vectors(i64 tokens, int dim) : dim_(dim), values_(tokens * dim) {}
  float* operator[](i64 token) { return &values_[token * dim_]; }

 private:
  i64 dim_;
  std::vector<float> values_;
};

/// A head's q or k after the L2 norm, and the gradient of that.
struct Normalized {
  Vectors values;
  Vectors gradients;
  std::vector<float> factors = {};
};

/// One key head of one span, with the value heads that read it.
class Group {
 public:
  Group(const Backward& p, const recurrent::Span& span, int key_head)
      : p_(p),
        o_(p.operands),
        span_(span),
        key_head_(key_head),
        dim_(o_.key_dim()),
        q_(normalized(o_.q)),
        k_(normalized(o_.k)),
        states_(span.length + 1, dim_),
        tokens_(span.length) {}

  void run() {
    for (int head = key_head_ * o_.ratio; head < (key_head_ + 1) * o_.ratio; ++head) {
      read_gates(head);
      for (int row = 0; row < o_.value_dim(); ++row) {
        if (!span_.padding()) {
          go_forward(head, row);
          go_back(head, row);
        }
        for (int t = 0; t < span_.length; ++t) cpu::store(row_of(p_.dv, t, head), p_.dv.dtype, row, tokens_[t].dv);
      }
      Gates* d_gates = p_.d_gates + i64{o_.sequences.first_row(span_)} * o_.heads() + head;
      for (int t = 0; t < span_.length; ++t) d_gates[i64{t} * o_.heads()] = tokens_[t].d_gates;
    }
    write(p_.dq, q_);
    write(p_.dk, k_);
  }

 private:
  struct Token {
    float decay;
    float beta;
    Gates d_gates = {};
    float error = 0;  // v − S k, in the current row
    float dv = 0;
  };

  [[nodiscard]] u8* row_of(const View4& view, int token, int head) const {
    return recurrent::at(view, span_.batch, span_.first + token, head, size_of(view.dtype));
  }

  [[nodiscard]] float load(const View4& view, int token, int head, int column = 0) const {
    return cpu::load(row_of(view, token, head), view.dtype, column);
  }

  [[nodiscard]] Normalized normalized(const View4& view) const {
    Normalized x = {{span_.length, dim_}, {span_.length, dim_}};
    for (int t = 0; t < span_.length; ++t) {
      for (int c = 0; c < dim_ && !span_.padding(); ++c) x.values[t][c] = load(view, t, key_head_, c);
      x.factors.push_back(o_.l2norm ? inverse_norm(dot(x.values[t], x.values[t], dim_)) : 1);
      for (int c = 0; c < dim_; ++c) x.values[t][c] *= x.factors[t];
    }
    return x;
  }

  void write(const View4& view, Normalized& x) const {
    for (int t = 0; t < span_.length; ++t) {
      const float along = o_.l2norm ? dot(x.values[t], x.gradients[t], dim_) : 0;
      for (int c = 0; c < dim_; ++c) {
        const float gradient = x.factors[t] * (x.gradients[t][c] - along * x.values[t][c]);
        cpu::store(row_of(view, t, key_head_), view.dtype, c, gradient);
      }
    }
  }

  void read_gates(int head) {
    for (int t = 0; t < span_.length; ++t) {
      Gates gates = {load(o_.g, t, head), load(o_.beta, t, head)};
      if (o_.a_log)
        gates = gates_of(gates.log_decay, gates.beta, cpu::load(o_.a_log, head), cpu::load(o_.dt_bias, head));
      tokens_[t] = {elementary::exp(gates.log_decay), gates.beta};
    }
  }

  /// `states_[t]` becomes the row before token t.
  void go_forward(int head, int row) {
    const View4& state = o_.sequences.state;
    const u8* start = recurrent::at(state, span_.slot, head, row, size_of(state.dtype));
    for (int c = 0; c < dim_; ++c) states_[0][c] = span_.has_state ? cpu::load(start, state.dtype, c) : 0;
    for (int t = 0; t < span_.length; ++t) {
      Token& token = tokens_[t];
      token.error = load(o_.v, t, head, row) - token.decay * dot(states_[t], k_.values[t], dim_);
      combine(states_[t + 1], token.decay, states_[t], token.beta * token.error, k_.values[t], dim_);
    }
  }

  void go_back(int head, int row) {
    cpu::allow_interrupt();
    std::vector<float> storage(dim_);
    float* d_state = storage.data();
    const auto add = [&](float* to, float factor, const float* x) { combine(to, 1, to, factor, x, dim_); };
    for (int t = span_.length - 1; t >= 0; --t) {
      Token& token = tokens_[t];
      const float d_out = o_.scale * load(o_.out, t, head, row);
      add(q_.gradients[t], d_out, states_[t + 1]);
      add(d_state, d_out, q_.values[t]);

      const float d_correction = dot(d_state, k_.values[t], dim_);
      token.dv = token.beta * d_correction;
      token.d_gates.beta += d_correction * token.error;
      add(k_.gradients[t], token.beta * token.error, d_state);
      add(k_.gradients[t], -token.dv * token.decay, states_[t]);

      combine(d_state, token.decay, d_state, -token.dv * token.decay, k_.values[t], dim_);
      token.d_gates.log_decay += dot(d_state, states_[t], dim_);
    }
  }

  const Backward& p_;
  const Operands& o_;
  recurrent::Span span_;
  int key_head_;
  int dim_;
  Normalized q_;
  Normalized k_;
  Vectors states_;
  std::vector<Token> tokens_;
};

void finish_gates(const Backward& p, i64 tile, int head) {
  const Operands& o = p.operands;
  const bool raw = p.totals.vectors > 0;
  float sums[2] = {};
  for (i64 row = tile * p.tile_rows; row < lesser<i64>((tile + 1) * p.tile_rows, o.sequences.rows()); ++row) {
    const auto entry = [&](const View4& view) {
      return recurrent::at(view, row / o.sequences.tokens, row % o.sequences.tokens, head, size_of(view.dtype));
    };
    const GateGradients d = gate_gradients(p.d_gates[row * o.heads() + head], raw, cpu::load(entry(o.g), o.g.dtype, 0),
                                           cpu::load(entry(o.beta), o.beta.dtype, 0),
                                           raw ? cpu::load(o.a_log, head) : 0, raw ? cpu::load(o.dt_bias, head) : 0);
    cpu::store(entry(p.dg), p.dg.dtype, 0, d.g);
    cpu::store(entry(p.dbeta), p.dbeta.dtype, 0, d.beta);
    sums[0] += d.a_log;
    sums[1] += d.g;
  }
  for (int i = 0; raw && i < 2; ++i) p.totals.of(tile, i)[head] = sums[i];
}

}  // namespace

void run_cpu(const Backward& problem) {
  const Operands& o = problem.operands;
  recurrent::check_on_host(o.sequences);
  const int key_heads = o.heads() / o.ratio;
  cpu::parallel_for(i64{o.sequences.spans()} * key_heads, [&](i64 task) {
    const recurrent::Span span = o.sequences.span(static_cast<int>(task / key_heads));
    if (span.length > 0) Group(problem, span, static_cast<int>(task % key_heads)).run();
  });
  cpu::parallel_for(problem.totals.tiles, [&](i64 tile) {
    for (int head = 0; head < o.heads(); ++head) finish_gates(problem, tile, head);
  });
}

}  // namespace samebits::ops::gdn
