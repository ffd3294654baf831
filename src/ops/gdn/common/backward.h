// What the back ends of `gdn_backward` share. Each first finds the gradients of q, k, v, the log decay and the step
// size. A second pass takes the last two on to the gates as they were given, and sums those of `a_log` and `dt_bias`.
#pragma once

#include "ops/gdn/spec.h"
#include "ops/recurrent/totals.h"

namespace samebits::ops::gdn {

/// A call, after its checks. Each gradient has the axes of its input.
struct Backward {
  Operands operands;  // `out` is the output's gradient
  View4 dq;
  View4 dk;
  View4 dv;
  View4 dg;
  View4 dbeta;
  recurrent::Totals totals;  // of `a_log` and `dt_bias`, or of no vectors
  Gates* d_gates = nullptr;  // [rows, HV], between the two passes

  static constexpr int tile_rows = 8;  // that one partial sum of `totals` has
};

/// The second pass on a GPU.
struct GatesConfig {
  SB_KERNEL(gdn::gpu::gdn_backward_gates, "ops/gdn/gpu/backward_gates.cuh");

  static constexpr int threads = 128;
};

struct GateGradients {
  float g;
  float beta;
  float a_log;  // this token's term. That of `dt_bias` is `g`
};

/// A gradient of 0 stays 0, although padding may hold NaN and a log decay may be −∞.
SB_EITHER_SIDE GateGradients gate_gradients(Gates d, bool raw, float a, float b, float a_log, float dt_bias) {
  using activation_steps::sigmoid;
  const float log_decay = raw ? gates_of(a, b, a_log, dt_bias).log_decay : a;
  const bool flat = d.log_decay == 0 || log_decay <= least_log_decay;
  if (!raw) return {flat ? 0 : d.log_decay, d.beta, 0};
  return {flat ? 0 : d.log_decay * -elementary::exp(a_log) * sigmoid(a + dt_bias, 1),
          d.beta == 0 ? 0 : d.beta * sigmoid(b, 1) * sigmoid(-b, 1), flat ? 0 : d.log_decay * log_decay};
}

}  // namespace samebits::ops::gdn
