// The rules for the arguments of `rope`, and their reduction to a `Problem`.
#include <cmath>

#include "ops/rope/problem.h"
#include "samebits/text.h"

namespace samebits::ops::rope {
namespace {

using enum Error::Kind;

/// Packed tokens are a batch of one.
View4 view_of(const check::Named& view) {
  View4 result = {const_cast<void*>(view.data), view.dtype, {1, 1, 1, 1}};
  for (int axis = -1; axis >= -view.shape->rank(); --axis) {
    result.shape[4 + axis] = (*view.shape)[axis];
    result.stride[4 + axis] = (*view.shape)[axis] > 1 ? (*view.strides)[axis] : 0;
  }
  return result;
}

/// `expected` has −1 where any extent goes.
View4 checked(const check::Named& view, check::DTypes types, Dims expected, Device device) {
  check::tensor(view, types, device);
  for (int axis = 0; axis < expected.rank(); ++axis) {
    if (expected[axis] < 0) expected[axis] = view.shape->rank() == expected.rank() ? (*view.shape)[axis] : 1;
  }
  check::shape(view, expected);
  check::dense_rows(view);
  if (expected[-1] < 1 || expected[-1] > max_dim) {
    fail(value, view.name, " has shape ", *view.shape, "; its head dimension must be from 1 to ", max_dim);
  }
  return view_of(view);
}

Dims with_any(Dims shape, int axis) {
  shape[axis] = -1;
  return shape;
}

TokenIndices indices_of(const char* name, const TensorView& view, const TensorView& q, bool may_broadcast) {
  check::tensor({name, view}, check::indices, q.device);
  const Dims tokens = q.rank() == 4 ? Dims{q.shape[0], q.shape[1]} : Dims{q.shape[0]};
  bool fits = view.rank() <= tokens.rank() && (may_broadcast || view.shape == tokens);
  for (int axis = -1; fits && axis >= -view.rank(); --axis)
    fits = view.shape[axis] == 1 || view.shape[axis] == tokens[axis];
  if (!fits) {
    fail(value, name, " has shape ", view.shape, "; it must be ", tokens,
         may_broadcast ? ", or broadcast to that" : "");
  }
  const View4 strided = view_of({name, view});
  return {{view.data, strided.stride[3], view.dtype}, strided.stride[2]};
}

Vector scale_of(const char* name, const std::optional<TensorView>& scale, const MutableTensorView& cache) {
  if (!scale) return {};
  if (!is_fp8(cache.dtype)) fail(value, name, " is given for a cache of type ", cache.dtype, "; only FP8 has a scale");
  check::tensor({name, *scale}, {DType::f32}, cache.device);
  if (scale->elements() == 1) return {.data = scale->data};
  const int axis = scale->rank() == 1 ? -1 : -2;
  if (scale->elements() != cache.shape[2] || scale->shape[axis] != cache.shape[2]) {
    fail(value, name, " has shape ", scale->shape, "; it must have one element, or one for each head: [",
         cache.shape[2], ']');
  }
  return {.data = scale->data, .stride = scale->strides[axis]};
}

void describe_cache(Problem& problem, const Arguments& call, const RopeCache& cache) {
  const TensorView& k = call.k;
  const check::DTypes types = {k.dtype, DType::e4m3, DType::e5m2};
  Heads& keys = problem.parts[1];
  Heads& values = problem.parts[2];
  values.in = checked({"v", cache.v}, {k.dtype}, with_any(k.shape, -1), k.device);
  keys.out = checked({"k_cache", cache.keys}, types, {-1, -1, k.shape[-2], k.shape[-1]}, k.device);
  const Dims of_values = {cache.keys.shape[0], cache.keys.shape[1], k.shape[-2], cache.v.shape[-1]};
  values.out = checked({"v_cache", cache.values}, {cache.keys.dtype}, of_values, k.device);
  keys.scale = scale_of("k_cache.scale", cache.key_scale, cache.keys);
  values.scale = scale_of("v_cache.scale", cache.value_scale, cache.values);
  keys.cached = values.cached = true;
  problem.slots = indices_of("slots", cache.slots, call.q, false);
  problem.slot_count = of_values[0] * of_values[1];
  if (problem.slot_count >= i64{1} << 31) {
    fail(value, "k_cache has shape ", cache.keys.shape, "; it must have fewer than 2^31 slots");
  }
}

void describe_norm(Problem& problem, const RopeOptions& options, const TensorView& q) {
  if (options.q_weight.has_value() != options.k_weight.has_value()) {
    fail(value, options.q_weight ? "q_weight" : "k_weight",
         " is given alone; q_weight and k_weight must come together");
  }
  if (!std::isfinite(options.eps) || options.eps < 0) {
    fail(value, "eps is ", options.eps, "; it must be finite and not negative");
  }
  if (!std::isfinite(options.weight_offset) || (options.weight_offset != 0 && !options.q_weight)) {
    fail(value, "weight_offset is ", options.weight_offset, "; it must be finite, and 0 if there are no weights");
  }
  problem.parts[0].weight = check::vector("q_weight", options.q_weight, q.shape[-1], check::floats, q.device);
  problem.parts[1].weight = check::vector("k_weight", options.k_weight, q.shape[-1], check::floats, q.device);
  problem.normalizes = options.q_weight.has_value();
  problem.eps = options.eps;
  problem.weight_offset = options.weight_offset;
}

}  // namespace

Problem describe(const Arguments& call, const char* q_name, const char* k_name) {
  const auto& [q, k, positions, rotary, q_out, options] = call;
  if (q.rank() != 3 && q.rank() != 4) {
    fail(value, q_name, " has shape ", q.shape, "; it must be [B, S, H, D] or [T, H, D]");
  }
  if (options.k_out.has_value() == options.cache.has_value()) {
    fail(value, "k_out and cache are both ", options.cache ? "given" : "missing", "; exactly one receives the keys");
  }
  Problem problem;
  problem.parts[0].in = checked({q_name, q}, {DType::bf16, DType::f16}, q.shape, q.device);
  problem.parts[0].out = checked({"q_out", q_out}, {q.dtype}, q.shape, q.device);
  problem.parts[1].in = checked({k_name, k}, {q.dtype}, with_any(q.shape, -2), q.device);
  if (options.k_out) problem.parts[1].out = checked({"k_out", *options.k_out}, {q.dtype}, k.shape, q.device);
  if (options.cache) describe_cache(problem, call, *options.cache);
  const i64 heads = q.shape[-2] + k.shape[-2] * (options.cache ? 2 : 1);
  if (heads >= i64{1} << 30 || greater<i64>(problem.tokens(), 1) >= (i64{1} << 31) / greater<i64>(heads, 1)) {
    fail(value, q_name, " has shape ", q.shape, " and ", k_name, " has shape ", k.shape,
         "; tokens × heads must be under 2^31");
  }
  problem.parts[1].first = static_cast<int>(q.shape[-2]);
  problem.parts[2].first = static_cast<int>(q.shape[-2] + k.shape[-2]);
  problem.heads = static_cast<int>(heads);
  problem.positions = indices_of("positions", positions, q, true);
  describe_norm(problem, options, q);

  if (rotary.dim < 0 || rotary.dim > q.shape[-1] || rotary.dim % 2 != 0) {
    fail(value, "rotary.dim is ", rotary.dim, "; it must be even, and from 0 to the head dimension, ", q.shape[-1]);
  }
  problem.rotary_dim = rotary.dim;
  problem.interleaved = rotary.interleaved;
  problem.frequencies = frequencies_of(rotary);
  return problem;
}

BackwardProblem describe_backward(const Arguments& reverse, const std::optional<RopeNorms>& norms) {
  BackwardProblem problem;
  problem.reverse = describe(reverse, "grad_q", "grad_k");
  for (u64& turns : problem.reverse.frequencies.turns) turns = -turns;
  if (!norms) return problem;

  const TensorView& grad_q = reverse.q;
  problem.inputs[0] = checked({"q", norms->q}, {grad_q.dtype}, grad_q.shape, grad_q.device);
  problem.inputs[1] = checked({"k", norms->k}, {grad_q.dtype}, reverse.k.shape, grad_q.device);
  if (norms->grad_q_weight.has_value() != norms->grad_k_weight.has_value()) {
    fail(value, "only one of grad_q_weight and grad_k_weight is given; they must come together");
  }
  if (norms->grad_q_weight && norms->grad_k_weight) {
    const check::Named views[] = {{"grad_q_weight", *norms->grad_q_weight}, {"grad_k_weight", *norms->grad_k_weight}};
    for (int i = 0; i < 2; ++i) {
      const View4 view = checked(views[i], check::floats, {grad_q.shape[-1]}, grad_q.device);
      problem.grad_weights[i] = {.data = view.data, .dtype = view.dtype};
    }
    problem.sums_weights = true;
  }
  return problem;
}

}  // namespace samebits::ops::rope
