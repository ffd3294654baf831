// The row operators on the host, one row at a time in FP32.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/rows/cpu/values.h"
#include "ops/rows/problem.h"

namespace samebits::ops::rows {
namespace {

/// The `k` highest ranks, in no order.
std::vector<u64> highest_ranks(const Values& x, int k) {
  std::vector<u64> ranks(x.size());
  for (int i = 0; i < std::ssize(x); ++i) ranks[i] = rank_of(key_of(x[i]), i);
  if (k < std::ssize(x)) std::nth_element(ranks.begin(), ranks.begin() + k, ranks.end(), std::greater());
  ranks.resize(k);
  return ranks;
}

/// The least rank that top-k and top-p keep.
u64 lowest_kept(const Values& x, const Values& weights, const Draw& draw) {
  std::vector<u64> ranks = highest_ranks(x, draw.top_k);
  if (draw.top_p == 1) return std::ranges::min(ranks);

  const auto mass = [&](u64 rank) { return mass_of(weights[index_in(rank)]); };
  u64 point = draw.last_point(std::transform_reduce(ranks.begin(), ranks.end(), u64{0}, std::plus(), mass));
  for (std::make_heap(ranks.begin(), ranks.end()); point >= mass(ranks.front()); ranks.pop_back()) {
    point -= mass(ranks.front());
    std::pop_heap(ranks.begin(), ranks.end());
  }
  return ranks.front();
}

int draw_token(const Values& x, const Values& weights, const Draw& draw) {
  if (draw.temperature == 0) return static_cast<int>(std::max_element(x.begin(), x.end()) - x.begin());
  const u64 lowest = lowest_kept(x, weights, draw);
  std::vector<u64> ends(x.size());
  u64 total = 0;
  for (int i = 0; i < std::ssize(x); ++i) {
    if (rank_of(key_of(x[i]), i) >= lowest) total += draw.mass_after_min_p(weights[i]);
    ends[i] = total;
  }
  return static_cast<int>(std::upper_bound(ends.begin(), ends.end(), draw.point(total)) - ends.begin());
}

template <ActivationKind Kind>
void activate_piece(const ActivationParams& params, const Row& row, int first, int count) {
  const Activation function = params.function;
  const int step = function.interleaved ? 2 : 1;
  Values x = read(params.x, row, count, first * step, step);
  if constexpr (is_gated(Kind)) {
    const Values up = read(params.x, row, count, first * step + (step == 2 ? 1 : params.batch.length), step);
    compute(x, [&, function](std::size_t i) { return activate<Kind>(function, x[i], up[i]); });
  } else {
    compute(x, [&, function](std::size_t i) { return activate<Kind>(function, x[i]); });
  }
  write(params.out, row, x, first);
}

}  // namespace

void run_cpu(const NormParams& params) {
  const int length = params.batch.length;
  const Values weight = params.weight.present ? read(params.weight, {}, length) : Values();
  for_each_row(params.batch, [&](const Row& row) {
    Values x = read(params.x, row, length);
    const Values gate = params.gate.present ? read(params.gate, row, length) : Values();
    if (params.residual.present) {
      const Values residual = read(params.residual, row, length);
      for (int i = 0; i < length; ++i) x[i] = cpu::round_to(params.residual.dtype, x[i] + residual[i]);
      if (params.residual_out.present) write(params.residual_out, row, x);
    }
    Values squares = x;
    for (float& value : squares) value *= value;
    const float scale = inverse_rms(tree_sum(std::move(squares)), length, params.eps);
    for (float& value : x) value *= scale;
    for (int i = 0; i < std::ssize(weight); ++i) x[i] *= weight[i] + params.weight_offset;
    if (params.gate.present) compute(x, [&](std::size_t i) { return gated(x[i], gate[i]); });
    write(params.out, row, x);
  });
}

void run_cpu(const ActivationParams& params) {
  for_each_piece(params.batch, [&](const Row& row, int first, int count) {
    with_kind(params.function.kind, [&](auto kind) { activate_piece<kind()>(params, row, first, count); });
  });
}

void run_cpu(const SoftmaxParams& params) {
  for_each_row(params.batch, [&](const Row& row) {
    Values x = read(params.x, row, params.batch.length);
    const Softmax softmax = softmax_of(x, value_of(params.temperature, row));
    const float sum = sum_of_weights(x, softmax);
    if (params.form == SoftmaxForm::picked_log) {
      const i64 index = params.index.index_or(row, 0);
      x = {index >= 0 && index < params.batch.length ? x[index] : not_a_number()};
    }
    if (params.form == SoftmaxForm::plain) {
      compute(x, [&, softmax, norm = 1 / sum](std::size_t i) { return softmax.weight(x[i]) * norm; });
    } else {
      compute(x,
              [&, softmax, norm = elementary::log(sum)](std::size_t i) { return softmax.log_probability(x[i], norm); });
    }
    write(params.out, row, x);
  });
}

void run_cpu(const TopKParams& params) {
  const i64 size = size_of(params.x.dtype);
  for_each_row(params.batch, [&](const Row& row) {
    std::vector<u64> ranks = highest_ranks(read(params.x, row, params.batch.length), params.k);
    std::sort(ranks.begin(), ranks.end(), std::greater());
    for (int i = 0; i < params.k; ++i) {
      const int index = index_in(ranks[i]);
      std::memcpy(static_cast<u8*>(params.values.at(row)) + i * size, static_cast<u8*>(params.x.at(row)) + index * size,
                  size);
      params.indices.set_index(row, i, index);
    }
  });
}

void run_cpu(const SampleParams& params) {
  for_each_row(params.batch, [&](const Row& row) {
    const Values x = read(params.x, row, params.batch.length);
    const Draw draw(params, row);
    const Softmax softmax = softmax_of(x, draw.temperature);
    const Values weights = weights_of(x, softmax);
    const int token = softmax.is_defined() && draw.is_in_range() ? draw_token(x, weights, draw) : -1;
    params.tokens.set_index(row, 0, token);
    if (!params.logprobs.present) return;
    write(
        params.logprobs, row,
        {token < 0 ? not_a_number() : softmax.log_probability(x[token], elementary::log(sum_of_weights(x, softmax)))});
  });
}

}  // namespace samebits::ops::rows
