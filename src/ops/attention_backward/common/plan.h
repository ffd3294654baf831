// The planning that the back ends share: all but the launch of a sweep's kernel.
#pragma once

#include "ops/attention_backward/common/config.h"
#include "ops/attention_backward/problem.h"

namespace samebits::ops::attention_backward {

/// What fixes a sweep's arithmetic. Only the types and the head dimensions decide it, so a sequence meets the same in
/// any batch.
struct SweepKind {
  DType dtype;
  Sweep sweep;
  bool softcap;
  u8 span_rows;  // the streamed rows of one head that are summed in ascending order
  u16 x_dim;     // D and Dv, padded
  u16 y_dim;
};

SweepKind kind_of(bool keys_resident, DType dtype, bool softcap, i64 x_dim, i64 y_dim);

inline bool has_no_rows(const View4& view) { return view.shape[0] == 0 || view.shape[1] == 0; }

struct SweepLaunch {
  SweepKind kind;
  SweepParams<View4> params;
  int blocks;  // they are persistent, one to an SM
};

/// Plans the whole pass, and calls `launch` for each sweep.
void plan_backward(const Problem& problem, Plan& plan, void (*launch)(const SweepLaunch& sweep, Plan& plan));

}  // namespace samebits::ops::attention_backward
