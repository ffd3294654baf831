#pragma once

#include "ops/operation.h"
#include "ops/rope/spec.h"
#include "samebits/rope.h"

namespace samebits::ops::rope {

struct Arguments {
  TensorView q;
  TensorView k;
  TensorView positions;
  Rotary rotary;
  MutableTensorView q_out;
  RopeOptions options;
};

/// Checks devices, types, shapes and strides, and looks at no pointer.
Problem describe(const Arguments& call);

/// Checks `rotary`, whose `dim` is at most `max_dim`.
const Frequencies& frequencies_of(const Rotary& rotary);

void run_cpu(const Problem& problem);

namespace gpu {
/// There may be no tokens.
void plan(const Problem& problem, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::rope
