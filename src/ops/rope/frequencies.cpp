// RoPE's frequencies, in IEEE double operations alone. A math library's last bit may differ between machines.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "cpu/machine.h"
#include "ops/rope/problem.h"
#include "samebits/text.h"

namespace samebits::ops::rope {
namespace {

constexpr double turn = 2 * std::numbers::pi;

/// From the series of artanh, for a positive and finite x.
double log_of(double x) {
  int exponent = 0;
  const double significand = std::frexp(x, &exponent);
  const double z = (significand - 1) / (significand + 1);
  double sum = 0;
  for (int n = 39; n > 0; n -= 2) sum = sum * z * z + 1.0 / n;
  return exponent * std::numbers::ln2 + 2 * z * sum;
}

double exp_of(double x) {
  const double exponent = std::round(x / std::numbers::ln2);
  const double rest = x - exponent * std::numbers::ln2;
  double sum = 1;
  for (int n = 16; n > 0; --n) sum = 1 + sum * rest / n;
  return std::ldexp(sum, static_cast<int>(exponent));
}

double fast_turns_of(const Rotary& r) { return r.fast_turns.value_or(r.scaling == RopeScaling::yarn ? 32 : 4); }

void check(const Rotary& r) {
  const auto require = [](bool holds, const char* field, auto value, const char* rule) {
    if (!holds) fail(Error::Kind::value, "rotary.", field, " is ", value, "; it must be ", rule);
  };
  require(std::isfinite(r.base) && r.base > 1, "base", r.base, "finite and over 1");
  require(r.scaling <= RopeScaling::yarn, "scaling", static_cast<int>(r.scaling), "one of RopeScaling's values");
  require(std::isfinite(r.factor) && r.factor >= 1, "factor", r.factor, "finite and at least 1");
  require(r.factor == 1 || r.scaling != RopeScaling::none, "factor", r.factor, "1 without a scaling");
  require(std::isfinite(static_cast<float>(r.attention_factor.value_or(1))), "attention_factor",
          r.attention_factor.value_or(1), "finite");
  if (r.scaling != RopeScaling::llama3 && r.scaling != RopeScaling::yarn) return;
  require(r.original_length > 0, "original_length", r.original_length, "positive under this scaling");
  require(std::isnormal(r.slow_turns) && r.slow_turns > 0, "slow_turns", r.slow_turns, "positive and finite");
  const double fast = fast_turns_of(r);
  require(std::isfinite(fast) && fast >= r.slow_turns, "fast_turns", fast, "finite and at least slow_turns");
}

/// From 0 for a pair that keeps its frequency to 1 for one whose frequency is divided by the whole factor.
double slowness(const Rotary& r, int pair, double frequency) {
  const auto length = static_cast<double>(r.original_length);
  const double fast = fast_turns_of(r);
  if (r.scaling == RopeScaling::llama3) {
    const double turns = length * frequency / turn;
    return turns >= fast ? 0 : turns <= r.slow_turns ? 1 : (fast - turns) / (fast - r.slow_turns);
  }
  if (r.scaling != RopeScaling::yarn) return 1;
  const auto pair_with = [&](double turns) {
    return r.dim * (log_of(length / turn) - log_of(turns)) / (2 * log_of(r.base));
  };
  const double first = std::max(r.truncate ? std::floor(pair_with(fast)) : pair_with(fast), 0.0);
  const double last = std::min(r.truncate ? std::ceil(pair_with(r.slow_turns)) : pair_with(r.slow_turns), r.dim - 1.0);
  return std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

Frequencies compute(const Rotary& r) {
  check(r);
  const cpu::IeeeMode mode;
  Frequencies result;
  for (int pair = 0; pair < r.dim / 2; ++pair) {
    const double frequency = exp_of(-2.0 * pair / r.dim * log_of(r.base));
    const double slow = slowness(r, pair, frequency);
    result.turns[pair] = static_cast<u64>(frequency * (1 - slow + slow / r.factor) / turn * 0x1p64);
  }
  const bool is_stretched = r.scaling == RopeScaling::yarn && r.factor > 1;
  result.magnitude = static_cast<float>(r.attention_factor.value_or(is_stretched ? 1 + 0.1 * log_of(r.factor) : 1));
  return result;
}

}  // namespace

// A model has one or two, and computing one takes longer than all the rest of a call.
const Frequencies& frequencies_of(const Rotary& rotary) {
  thread_local std::array<std::pair<Rotary, Frequencies>, 4> recent = {};
  thread_local std::size_t replaced = 0;
  for (const auto& [key, frequencies] : recent) {
    if (key == rotary) return frequencies;
  }
  return (recent[replaced++ % recent.size()] = {rotary, compute(rotary)}).second;
}

}  // namespace samebits::ops::rope
