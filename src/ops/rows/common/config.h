#pragma once

#include "common/base.h"
#include "device/core/order.h"
#include "samebits/activation.h"

namespace samebits::ops::rows {

inline constexpr int max_length = 1 << 20;
inline constexpr int max_activation_length = 1 << 30;
inline constexpr int max_k = 4096;

/// A position along the three axes that the leading ones merge into, from the innermost.
struct Row {
  int along[3];
};

/// An optional argument that has a row, or one element, for each row of the input.
struct Tensor {
  void* data = nullptr;
  i64 stride[3] = {};  // in bytes
  DType dtype = DType::f32;
  bool present = false;

  [[nodiscard]] constexpr void* at(const Row& row) const {
    i64 offset = 0;
    for (int axis = 0; axis < 3; ++axis) offset += static_cast<u32>(row.along[axis]) * stride[axis];
    return static_cast<u8*>(data) + offset;
  }

  [[nodiscard]] constexpr float f32_or(const Row& row, float absent) const {
    return present ? *static_cast<const float*>(at(row)) : absent;
  }

  [[nodiscard]] constexpr i64 index_or(const Row& row, i64 absent) const {
    return present ? Vector{.data = at(row), .dtype = dtype}.index_at(0) : absent;
  }

  constexpr void set_index(const Row& row, int column, int index) const {
    if (dtype == DType::i64) {
      static_cast<i64*>(at(row))[column] = index;
    } else {
      static_cast<int*>(at(row))[column] = index;
    }
  }
};

/// A `PerRow` argument as kernels take it: a tensor, or else one number for all rows.
template <class Number>
struct Setting {
  Tensor tensor;
  Number number = 0;
};

constexpr float value_of(const Setting<float>& setting, const Row& row) {
  return setting.tensor.f32_or(row, setting.number);
}

constexpr i64 value_of(const Setting<i64>& setting, const Row& row) {
  return setting.tensor.index_or(row, setting.number);
}

/// A block's dynamic shared memory, in this order.
struct SharedLayout {
  int table_bytes = 0;       // of each of two alternating tables, in which warps and blocks exchange partial results
  int cache_bytes = 0;       // the block's spans of the row, or as many as fit
  int grad_cache_bytes = 0;  // the same spans of the row's gradient
  int list_bytes = 0;        // the ranks of a `Shortlist`
  int histogram_bytes = 0;   // two words for each of `mass_bins`, or nothing
  int buffer_bytes = 0;      // a span for each warp, where rows that aren't aligned need it

  [[nodiscard]] constexpr int cache() const { return 2 * table_bytes; }
  [[nodiscard]] constexpr int grad_cache() const { return cache() + cache_bytes; }
  [[nodiscard]] constexpr int list() const { return grad_cache() + grad_cache_bytes; }
  [[nodiscard]] constexpr int histogram() const { return list() + list_bytes; }
  [[nodiscard]] constexpr int buffers() const { return histogram() + histogram_bytes; }
  [[nodiscard]] constexpr int bytes() const { return buffers() + buffer_bytes; }
};

struct Batch {
  int rows = 0;
  int length = 0;
  core::Divisor extents[2] = {};  // of the two inner axes
  bool aligned = false;           // every row of values starts and ends on a multiple of 16 bytes
  SharedLayout shared = {};       // set by the planner

  [[nodiscard]] constexpr bool empty() const { return rows == 0 || length == 0; }
  [[nodiscard]] constexpr Row operator[](int index) const {
    const int above = extents[0].quotient(index);
    return {{index - above * extents[0].value(), extents[1].remainder(above), extents[1].quotient(above)}};
  }
};

/// The *team* is the set of threads that share a row.
enum class Reach : u8 {
  lanes,    // some lanes of a warp, which hold the row in registers
  block,    // a block, whose warps hold one span each in registers
  cluster,  // a cluster, whose warps take spans in turn, and return to them in each pass
  lone,     // one block that works as a cluster does, on the portable targets
};

/// How threads share a row. No result depends on it.
///
/// A row is cut into *spans*, each the work of up to one warp, and a span into *runs*, each one vectorized access. The
/// runs go to the span's lanes round-robin.
struct Shape {
  Reach reach = Reach::lanes;
  u8 lanes = 32;  // in a span
  u8 held = 4;    // runs in a lane
  u8 run = 8;     // elements that move in one access

  SB_FIELDS(reach, lanes, held, run);

  /// Whether a pass is a loop over spans, which the team caches in shared memory or reads again.
  SB_CONSTEVAL bool loops() const { return reach == Reach::cluster || reach == Reach::lone; }
  SB_CONSTEVAL int per_lane() const { return held * run; }
  SB_CONSTEVAL int step() const { return lanes * run; }
  SB_CONSTEVAL int span() const { return lanes * per_lane(); }
  SB_CONSTEVAL int max_threads() const { return reach == Reach::lanes ? 128 : reach == Reach::block ? 512 : 1024; }
};

/// How far a lane's element `i` lies past its first.
template <Shape S>
constexpr int offset_in(int i) {
  return i / S.run * S.step() + i % S.run;
}

inline constexpr int max_cluster = 8;
inline constexpr int cluster_span = 1024;
inline constexpr int digit_bits = 8;  // of a key, in each pass of a radix select
inline constexpr int digits = 1 << digit_bits;
inline constexpr int digit_groups = digits / 32;
inline constexpr int shortlist_length = 1024;
inline constexpr int mass_bins = 4096;

/// No kernel of a team has more static shared memory. Most of it is the histogram of a radix select.
inline constexpr int most_static_bytes = 9 * 1024;

struct NormConfig {
  Shape shape;
  DType x, out, weight, gate, residual;
  bool has_weight, has_gate, has_residual;

  SB_KERNEL(rows::rms_norm, "ops/rows/gpu/rows.cuh", shape, x, out, weight, gate, residual, has_weight, has_gate,
            has_residual);

  /// A lone block has few threads, so that each has the registers for a span of every input.
  SB_CONSTEVAL int max_threads() const { return shape.reach == Reach::lone ? 256 : shape.max_threads(); }
};

struct NormParams {
  Batch batch;
  Tensor x, out, weight, gate, residual, residual_out;
  float eps = 0;
  float weight_offset = 0;
};

struct ActivationConfig {
  Shape shape;
  DType x, out;
  ActivationKind kind;
  bool interleaved;

  SB_KERNEL(rows::activation, "ops/rows/gpu/rows.cuh", shape, x, out, kind, interleaved);
};

struct ActivationParams {
  Batch batch;  // its length is that of `out`
  Tensor x, out;
  Activation function;
  core::Divisor spans;  // in a row; set by the planner
};

enum class SoftmaxForm : u8 { plain, log, picked_log };

struct SoftmaxConfig {
  Shape shape;
  DType x, out;
  SoftmaxForm form;

  SB_KERNEL(rows::softmax, "ops/rows/gpu/rows.cuh", shape, x, out, form);

  /// Whether a thread needs only 32 registers, so that an SM holds 64 warps.
  SB_CONSTEVAL bool is_light() const {
    return shape.reach == Reach::cluster && shape.run == 8 && form != SoftmaxForm::plain;
  }
};

struct SoftmaxParams {
  Batch batch;
  Tensor x, out, index;
  Setting<float> temperature;
  SoftmaxForm form = SoftmaxForm::plain;
  int rows_ahead = 0;  // how far ahead of its own row a cluster prefetches to L2; set by the planner
};

struct TopKConfig {
  Shape shape;
  DType x;

  SB_KERNEL(rows::top_k, "ops/rows/gpu/top_k.cuh", shape, x);
};

struct TopKParams {
  Batch batch;
  Tensor x, values, indices;
  int k = 0;
};

struct SampleConfig {
  Shape shape;
  DType x;

  SB_KERNEL(rows::sample, "ops/rows/gpu/sample.cuh", shape, x);
};

struct SampleParams {
  Batch batch;
  Tensor x, tokens, logprobs;
  Setting<float> temperature, top_p, min_p;
  Setting<i64> top_k, seed, position;
};

}  // namespace samebits::ops::rows
