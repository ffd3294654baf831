// Reads a head's gates in two steps, so that other work can hide the loads.
#pragma once

#include "ops/gdn/spec.h"
#include "ops/recurrent/packed.cuh"

namespace samebits::ops::gdn {

struct RawGates {
  recurrent::Scalar g;
  recurrent::Scalar beta;
  recurrent::Scalar a_log;
  recurrent::Scalar dt_bias;

  static SB_INLINE RawGates load(const Operands& o, u32 batch, u32 token, u32 head) {
    const auto entry = [&](const View4& view) {
      return recurrent::Scalar::load(view.data, view.dtype,
                                     batch * view.stride[0] + token * view.stride[1] + head * view.stride[2]);
    };
    // Without the vectors, g stands in for them: a branch here would wait for the loads before it.
    const auto of_head = [&](const Vector& vector) {
      return recurrent::Scalar::load(vector ? vector.data : o.g.data, vector ? vector.dtype : o.g.dtype,
                                     head * vector.stride);
    };
    return {entry(o.g), entry(o.beta), of_head(o.a_log), of_head(o.dt_bias)};
  }

  [[nodiscard]] SB_INLINE Gates finish(const Operands& o) const {
    const Gates given = {g.value(o.g.dtype), beta.value(o.beta.dtype)};
    if (!o.a_log) return given;
    return gates_of(given.log_decay, given.beta, a_log.value(o.a_log.dtype), dt_bias.value(o.dt_bias.dtype));
  }
};

}  // namespace samebits::ops::gdn
