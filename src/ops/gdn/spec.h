// The arithmetic that both back ends share. docs/numerics.md states it in full.
#pragma once

#include "common/base.h"
#include "common/elementary.h"
#include "ops/recurrent/spec.h"

namespace samebits::ops::gdn {

/// A call, after its checks. Packed tokens are a batch of one.
struct Operands {
  View4 q;  // [B, T, H, K]
  View4 k;
  View4 v;  // [B, T, HV, V]
  View4 out;
  View4 g;  // [B, T, HV, 1]
  View4 beta;
  Vector a_log;
  Vector dt_bias;
  recurrent::Sequences sequences;
  int ratio = 1;  // value heads for each key head
  float scale = 1;
  bool l2norm = true;

  [[nodiscard]] constexpr int heads() const { return static_cast<int>(v.shape[2]); }
  [[nodiscard]] constexpr int key_dim() const { return static_cast<int>(k.shape[3]); }
  [[nodiscard]] constexpr int value_dim() const { return static_cast<int>(v.shape[3]); }
};

// A sum over K has 8 partial sums, or *strands*, one for each lane. Strand j takes the j-th 16 bytes of every 128 in a
// row of the state. It sums its even and its odd columns in two chains of FMAs from +0, and adds the two. The strands
// then meet in a balanced tree of neighbours. So 8 lanes read a row in whole lines, however many rows each holds.
inline constexpr int strands = 8;
inline constexpr int piece_bytes = 16;

/// The column of a strand's `i`-th term.
constexpr int column_of(DType state, int strand, int i) {
  const int piece = piece_bytes / size_of(state);
  return (i / piece * strands + strand) * piece + i % piece;
}

/// The balanced tree over `Count` strands from `first` on.
template <int Count = strands, class Strand>
constexpr auto join_strands(const Strand& strand, int first = 0) {
  if constexpr (Count == 1) {
    return strand(first);
  } else {
    return join_strands<Count / 2>(strand, first) + join_strands<Count / 2>(strand, first + Count / 2);
  }
}

inline constexpr float norm_epsilon = 1e-6F;

/// What multiplies a q or k whose squares have this sum.
SB_EITHER_SIDE float inverse_norm(float squares) {
#ifdef __CUDA_ARCH__
  return 1.0F / __fsqrt_rn(squares + norm_epsilon);
#else
  return 1.0F / __builtin_sqrtf(squares + norm_epsilon);
#endif
}

struct Gates {
  float log_decay;
  float beta;
};

/// Computes the gates from the raw projections.
SB_EITHER_SIDE Gates gates_of(float a, float b, float a_log, float dt_bias) {
  using namespace elementary;
  const float x = a + dt_bias;
  const float softplus = at_least(x, 0) + elementary::log1p(exp_flushed(-magnitude(x)));
  return {-elementary::exp(a_log) * softplus, 1.0F / (1.0F + elementary::exp(-b))};
}

/// Prefill's unit of tokens, counted from a sequence's first. It is part of the specification.
inline constexpr int chunk_tokens = 64;
inline constexpr int chunk_steps = chunk_tokens / 16;

/// In a chunk's running sum, a lower log decay counts as this. Either way the state is gone.
inline constexpr float least_log_decay = -100;

/// A token's term in that sum, which is in base 2. A huge term would swallow those after it, and differences of −∞ are
/// NaN.
SB_EITHER_SIDE float chunk_log2_decay(float log_decay) {
  return elementary::at_least(log_decay, least_log_decay) * 1.442695F;
}

}  // namespace samebits::ops::gdn
