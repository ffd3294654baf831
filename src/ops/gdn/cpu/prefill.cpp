// `gdn_prefill` on the CPU, with the H100's bits: the steps of common/solve.cuh and sm90/sweep.cuh, on the models of
// the tensor core and the special-function unit.
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/approximate.h"
#include "cpu/threads.h"
#include "ops/gdn/cpu/blocks.h"
#include "ops/gdn/cpu/head.h"

namespace samebits::ops::gdn {
namespace {

using cpu::approximate::exp2;
using Factors = std::array<float, chunk_tokens>;

constexpr int block = chunk_tokens / chunk_steps;

// The inverse is worked out in blocks of FP16. A right operand is transposed.
cpu::Matrix left_block(const Sums& x, int row = 0, int column = 0) {
  return rounded(DType::f16, block, block, [&](int i, int k) { return x(row + i, column + k); });
}
cpu::Matrix right_block(const Sums& x, int row = 0, int column = 0) {
  return rounded(DType::f16, block, block, [&](int j, int k) { return x(row + k, column + j); });
}

/// (I − n)⁻¹ for the diagonal block at `first`. If X inverts the diagonal blocks of one size, then X + X (n X) inverts
/// those of twice that size, where n X is cut down to the blocks that join each pair.
Sums invert_block(const Sums& n, int first) {
  Sums x(block, block);
  x.for_each([&](float& entry, int i, int j) { entry = i == j ? 1 : (i ^ j) == 1 ? n(first + i, first + j) : 0; });
  for (int size = 2; size < block; size *= 2) {
    Sums joints(left_block(n, first, first), right_block(x));
    joints.for_each([&](float& entry, int i, int j) { entry = ((i ^ j) & -size) == size ? entry : 0; });
    x.add(left_block(x), right_block(joints));
  }
  return x;
}

/// (I − n)⁻¹ for a strictly lower n, by block substitution: X[r][c] = X[r][r] · Σ n[r][m] X[m][c].
Sums invert(const Sums& n) {
  Sums x(chunk_tokens, chunk_tokens);
  for (int row = 0; row < chunk_tokens; row += block) {
    const auto keep = [&](int column, Sums part) {
      part.for_each([&](float entry, int i, int j) { x(row + i, column + j) = entry; });
    };
    keep(row, invert_block(n, row));
    for (int column = 0; column < row; column += block) {
      Sums sum(block, block);
      for (int m = column; m < row; m += block) sum.add(left_block(n, row, m), right_block(x, m, column));
      keep(column, Sums(left_block(x, row, row), right_block(sum)));
    }
  }
  return x;
}

/// Up to 64 tokens of one head. Those past the sequence's end are zeros, which neither decay the state nor write to it.
class Chunk {
 public:
  Chunk(const Head& head, int start)
      : head_(head),
        o_(head.o),
        type_(o_.q.dtype),
        start_(start),
        length_(lesser(chunk_tokens, head.span.length - start)),
        queries_(read(o_.q)),
        keys_(read(o_.k)) {
    sum_gates();
    solve();
  }

  /// Writes the outputs, and takes the state `[V, K]` to the chunk's end.
  void sweep(Sums& state) const {
    const int rows = o_.value_dim();
    const float whole = decays_.back();
    Factors key_factors;
    Factors query_factors;
    Factors carry_factors;
    for (int t = 0; t < chunk_tokens; ++t) {
      key_factors[t] = exp2(decays_[t]) * key_norms_[t];
      query_factors[t] = exp2(decays_[t]) * query_norms_[t];
      carry_factors[t] = exp2(whole - decays_[t]) * key_norms_[t];
    }

    const cpu::Matrix old = rounded(type_, rows, o_.key_dim(), state);
    const Sums recalled(old, keys_);
    const auto residual = [&](int i, int t) {
      const float value = t < length_ ? cpu::load(head_.row(o_.v, start_ + t), type_, i) : 0;
      return std::fma(-key_factors[t], recalled(i, t), value);
    };
    const Sums corrections(rounded(type_, rows, chunk_tokens, residual), solver_);

    Sums out(old, queries_);
    out.for_each([&](float& entry, int /*i*/, int t) { entry *= query_factors[t]; });
    out.add(rounded(type_, rows, chunk_tokens, corrections), scores_);
    for (int t = 0; t < length_; ++t) {
      for (int i = 0; i < rows; ++i) cpu::store(head_.row(o_.out, start_ + t), type_, i, out(i, t));
    }

    state.for_each([decay = exp2(whole)](float& entry, int /*i*/, int /*c*/) { entry *= decay; });
    const auto carried = [&](int i, int t) { return corrections(i, t) * carry_factors[t]; };
    const auto key = [&](int c, int t) { return cpu::load(keys_.panel(t, t + 1).data, type_, c); };
    state.add(rounded(type_, rows, chunk_tokens, carried), rounded(type_, o_.key_dim(), chunk_tokens, key));
  }

 private:
  [[nodiscard]] cpu::Matrix read(const View4& view) const {
    cpu::Matrix matrix(type_, chunk_tokens, o_.key_dim());
    for (int t = 0; t < length_; ++t) std::memcpy(matrix.row(t), head_.key_row(view, start_ + t), matrix.row_bytes());
    return matrix;
  }

  /// The running sum goes over pairs of tokens, in the order of a warp's Kogge-Stone scan.
  void sum_gates() {
    Factors logs = {};
    for (int t = 0; t < length_; ++t) {
      const Gates gates = head_.gates(start_ + t);
      logs[t] = chunk_log2_decay(gates.log_decay);
      betas_[t] = gates.beta;
    }
    for (int t = 1; t < chunk_tokens; t += 2) decays_[t] = logs[t - 1] + logs[t];
    for (int distance = 2; distance < chunk_tokens; distance *= 2) {
      for (int t = chunk_tokens - 1; t > distance; t -= 2) decays_[t] += decays_[t - distance];
    }
    for (int t = 0; t < chunk_tokens; t += 2) decays_[t] = (t > 0 ? decays_[t - 1] : 0) + logs[t];
  }

  /// From the diagonal of x xᵀ.
  [[nodiscard]] Factors norms(const Sums& products, float scale) const {
    Factors norms = {};
    for (int t = 0; t < length_; ++t) {
      const float squares = products(t, t);
      if (squares != 0) norms[t] = (o_.l2norm ? cpu::approximate::rsqrt(squares + norm_epsilon) : 1.0F) * scale;
    }
    return norms;
  }

  void solve() {
    Sums system(keys_, keys_);
    const Sums query_key(queries_, keys_);
    key_norms_ = norms(system, 1);
    query_norms_ = norms(Sums(queries_, queries_), o_.scale);

    const auto factor = [&](int i, int j) { return exp2(decays_[i] - decays_[j]) * key_norms_[j]; };
    scores_ = rounded(type_, chunk_tokens, chunk_tokens, [&](int i, int j) {
      return i < length_ && j <= i ? query_key(i, j) * query_norms_[i] * factor(i, j) : 0;
    });
    system.for_each([&](float& entry, int i, int j) {
      entry = i < length_ && j < i ? entry * (-betas_[i] * key_norms_[i]) * factor(i, j) : 0;
    });
    const Sums inverse = invert(system);
    solver_ = rounded(type_, chunk_tokens, chunk_tokens,
                      [&](int i, int j) { return j / block <= i / block ? inverse(i, j) * betas_[j] : 0; });
  }

  const Head& head_;
  const Operands& o_;
  DType type_;
  int start_;
  int length_;
  cpu::Matrix queries_;
  cpu::Matrix keys_;
  Factors decays_ = {};  // G / ln 2
  Factors betas_ = {};
  Factors key_norms_ = {};
  Factors query_norms_ = {};
  cpu::Matrix solver_{type_, 0, 0};  // (I + L)⁻¹ · diag(beta)
  cpu::Matrix scores_{type_, 0, 0};  // exp(Gi − Gj) · qi·kj for j ≤ i
};

}  // namespace

void prefill(const Head& head) {
  const recurrent::Sequences& sequences = head.o.sequences;
  const DType type = sequences.state.dtype;
  const auto row = [&](int i) { return recurrent::at(sequences.state, head.span.slot, head.index, i, size_of(type)); };
  Sums state(head.o.value_dim(), head.o.key_dim());
  if (head.span.has_state) state.for_each([&](float& entry, int i, int c) { entry = cpu::load(row(i), type, c); });
  for (int start = 0; start < head.span.length; start += chunk_tokens) {
    cpu::allow_interrupt();
    Chunk(head, start).sweep(state);
  }
  if (sequences.update_state) state.for_each([&](float entry, int i, int c) { cpu::store(row(i), type, c, entry); });
}

}  // namespace samebits::ops::gdn
