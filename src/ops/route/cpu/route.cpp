#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/route/problem.h"

namespace samebits::ops::route {
namespace {

float sum_of(std::span<const float> terms) {
  std::array<float, strands> sums = {};
  for (std::size_t i = 0; i < terms.size(); ++i) sums[i % strands] += terms[i];
  for (std::size_t count = strands / 2; count > 0; count /= 2) {
    for (std::size_t i = 0; i < count; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
  }
  return sums[0];
}

/// Takes the first of the highest keys out of play. Returns its index and its value.
std::pair<int, float> take_best(std::span<u32> keys) {
  const auto best = std::ranges::max_element(keys);
  return {static_cast<int>(best - keys.begin()), value_of(std::exchange(*best, 0))};
}

void keep_top_groups(std::span<u32> keys, const Problem& problem) {
  const std::size_t size = keys.size() / problem.groups;
  std::vector<u32> group_keys;
  for (std::size_t first = 0; first < keys.size(); first += size) {
    std::vector<u32> own(&keys[first], &keys[first] + size);
    const float best = take_best(own).second;
    group_keys.push_back(key_of(best + take_best(own).second));
  }
  for (int i = 0; i < problem.top_groups; ++i) take_best(group_keys);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (group_keys[i / size] != 0) keys[i] = 0;
  }
}

void route_token(const Problem& problem, i64 token) {
  std::vector<float> terms(problem.experts);
  std::vector<u32> keys(problem.experts);
  for (int i = 0; i < problem.experts; ++i) {
    const float logit = cpu::load(problem.logits.data, problem.logits.dtype, problem.logits.offset(token, i));
    terms[i] = problem.sigmoid ? sigmoid(logit) : logit;
    keys[i] = key_of(problem.bias ? terms[i] + cpu::load(problem.bias, i) : terms[i]);
  }
  if (!problem.sigmoid) {
    const float largest = value_of(std::ranges::max(keys));
    for (float& term : terms) term = softmax_term(term, largest);
  }
  if (problem.top_groups < problem.groups) keep_top_groups(keys, problem);

  std::vector<int> ids(problem.k);
  std::vector<float> chosen(problem.k);
  for (int place = 0; place < problem.k; ++place) chosen[place] = terms[ids[place] = take_best(keys).first];
  const float sum = sum_of(problem.normalize ? chosen : terms);
  for (int place = 0; place < problem.k; ++place)
    problem.store(token, place, weight_of(problem, chosen[place], sum), ids[place]);
}

void differentiate_token(const BackwardProblem& backward, i64 token) {
  const Problem& p = backward.forward;
  const auto logit = [&](int expert) {
    return cpu::load(p.logits.data, p.logits.dtype, p.logits.offset(token, expert));
  };
  const float largest = logit(backward.id(token, 0));
  std::vector<float> terms(p.experts);
  for (int i = 0; i < p.experts; ++i) terms[i] = p.sigmoid ? sigmoid(logit(i)) : softmax_term(logit(i), largest);

  std::vector<float> chosen(p.k);
  std::vector<float> weighted(p.k);
  std::vector<std::optional<float>> grads(p.experts);
  for (int place = 0; place < p.k; ++place) {
    const int id = backward.id(token, place);
    grads[id] = backward.grad(token, place);
    chosen[place] = terms[id];
    weighted[place] = terms[id] * backward.grad(token, place);
  }
  const float sum = sum_of(backward.sums_all() ? terms : chosen);
  const float mean = mean_gradient(backward, sum_of(weighted), sum);
  for (int i = 0; i < p.experts; ++i) {
    const bool has_part = grads[i] || backward.sums_all();
    const float gradient = has_part ? logit_gradient(p, logit(i), terms[i], sum, grads[i].value_or(0), mean) : 0;
    cpu::store(backward.out.data, backward.out.dtype, backward.out.offset(token, i), gradient);
  }
}

}  // namespace

void run_cpu(const BackwardProblem& problem) {
  cpu::parallel_for(problem.forward.tokens, [&](i64 token) { differentiate_token(problem, token); });
}

void run_cpu(const Problem& problem) {
  cpu::parallel_for(problem.tokens, [&](i64 token) { route_token(problem, token); });
}

}  // namespace samebits::ops::route
