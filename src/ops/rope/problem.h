#pragma once

#include "ops/operation.h"
#include "ops/rope/backward.h"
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
Problem describe(const Arguments& call, const char* q_name = "q", const char* k_name = "k");

/// `reverse` has the gradients in place of q and k, and the options of `norms`.
BackwardProblem describe_backward(const Arguments& reverse, const std::optional<RopeNorms>& norms);

/// Checks `rotary`, whose `dim` is at most `max_dim`.
const Frequencies& frequencies_of(const Rotary& rotary);

void run_cpu(const Problem& problem);
/// For a problem with norms.
void run_cpu(const BackwardProblem& problem);

namespace gpu {
/// There may be no tokens.
void plan(const Problem& problem, Plan& plan);
void plan(const BackwardProblem& problem, Plan& plan);
}  // namespace gpu

}  // namespace samebits::ops::rope
