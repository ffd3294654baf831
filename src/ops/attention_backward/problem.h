#pragma once

#include "ops/attention_backward/spec.h"
#include "ops/backend.h"
#include "samebits/attention.h"

namespace samebits::ops::attention_backward {

/// A checked call. Its views are `[B, S, H, D]`, with B = 1 for a packed tensor and D = 1 for the LSE.
struct Problem {
  View4 q, k, v, out, lse;
  View4 grad_out;
  View4 grad_lse;                // null if there is none
  View4 grad_q, grad_k, grad_v;  // stride 1 along D
  bool has_sinks = false;
  Vector sinks;
  Vector grad_sinks;  // it is written
  Sequences sequences;
  float scale = 1.0F;
  float softcap = 0;  // 0: none

  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[2]); }
  [[nodiscard]] int group() const { return static_cast<int>(q.shape[2] / k.shape[2]); }
  [[nodiscard]] int tokens() const { return static_cast<int>(q.shape[0] * q.shape[1]); }
};

void run_cpu(const Problem& problem);

namespace sm80 {
extern const Backend<Problem> backend;
}

namespace sm90 {
extern const Backend<Problem> backend;
}

}  // namespace samebits::ops::attention_backward
