// What the host and the kernels of attention's backward pass share on every architecture.
#pragma once

#include "device/core/layout.h"
#include "device/core/order.h"
#include "ops/attention_backward/spec.h"

namespace samebits::ops::attention_backward {

/// The gradients that a sweep sums. Where a thread can't hold both dK and dV, the sweep is *split*: each of the two
/// warpgroups that compute sums one of them, for the same keys.
enum class Sweep : u8 { dq, dk_dv, dk_dv_split };

/// The resident rows of an item.
constexpr int item_rows(Sweep sweep) { return (sweep == Sweep::dk_dv_split ? 1 : 2) * core::warpgroup_rows; }

/// A block of resident rows of one head, and the streamed tiles that any of them meets.
struct Item {
  Sequence sequence;  // `trimmed`, with the resident rows as its queries
  int first_row;
  Range tiles;
  int batch;  // negative once no work is left
  int head;
  int streamed_batch;
  int streamed_head;  // the first of them
};

/// Where a gradient goes.
struct Destination {
  View4 view;
  bool aligned;  // rows start and end on multiples of 16 bytes
};

/// An `Operand` is a `View4` whose rows are aligned to 16 bytes, or a `TensorMap` of one.
template <class Operand>
struct SweepParams {
  Operand resident_x;
  Operand resident_y;
  Operand x;
  Operand y;
  Destination grad_x;
  Destination grad_y;
  Sequences sequences;  // with the resident rows as queries
  RowStatistics statistics;
  u64* tickets;
  int items;
  int slots;                // for blocks of rows, in each head of each batch
  core::RasterOrder order;  // its rows are (batch, head), and its columns slots
  core::Divisor heads;      // resident ones
  core::Divisor group;
  float scale;
  float before_cap;  // a logit in base 2 is score · scale_log2, or tanh(score · before_cap) · scale_log2
  float scale_log2;
  bool overlaps;  // it need not wait for the kernel before it, which is the other sweep
};

/// The parameters of the kernel that a back end's `Config` names.
template <auto C>
using ParamsOf = SweepParams<typename decltype(C)::Operand>;

struct StatisticsConfig {
  DType dtype;

  SB_KERNEL(attention_backward::attention_backward_statistics, "ops/attention_backward/common/statistics.cuh", dtype);

  static constexpr int threads = 256;
  static constexpr int team = 8;  // the lanes that share a row
};

inline constexpr int sweeps = 2;

struct StatisticsParams {
  View4 out;  // these two have rows that are aligned to 16 bytes
  View4 grad_out;
  View4 lse;
  View4 grad_lse;
  RowStatistics statistics;
  u64* tickets;  // a counter for each sweep, to be set to 0
  core::Divisor heads;
  core::Divisor length;
};

struct SinksConfig {
  DType dtype;  // of the gradient

  SB_KERNEL(attention_backward::attention_backward_sinks, "ops/attention_backward/common/statistics.cuh", dtype);

  static constexpr int threads = 1024;
};

struct SinksParams {
  RowStatistics statistics;
  Vector sinks;
  Vector grad_sinks;
};

}  // namespace samebits::ops::attention_backward
