#include <array>
#include <unordered_map>

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/quantize/spec.h"
#include "ops/rope/problem.h"
#include "ops/rows/cpu/chains.h"
#include "samebits/text.h"

namespace samebits::ops::rope {
namespace {

using Channels = std::array<float, max_dim>;
using Rotations = std::array<Rotation, max_dim / 2>;

Channels read_head(const View4& view, int row, int column, int head) {
  Channels x = {};
  const i64 from = head_offset(view, row, column, head);
  for (int i = 0; i < view.shape[3]; ++i) x[i] = cpu::load(view.data, view.dtype, from + i);
  return x;
}

/// As `rms_norm` would, whose sum is a balanced tree.
void normalize(Channels& x, const Heads& part, const Problem& problem) {
  Channels sums = x;
  for (float& value : sums) value *= value;
  for (std::size_t count = max_dim / 2; count > 0; count /= 2) {
    for (std::size_t i = 0; i < count; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
  }
  const auto dim = static_cast<int>(part.in.shape[3]);
  const float scale = rows::inverse_rms(sums[0], dim, problem.eps);
  for (int i = 0; i < dim; ++i) {
    x[i] = cpu::round_to(part.in.dtype, x[i] * scale * (cpu::load(part.weight, i) + problem.weight_offset));
  }
}

void rotate(Channels& x, DType type, const Rotations& rotations, const Problem& problem) {
  const Channels before = x;
  for (int i = 0; i < problem.rotary_dim; ++i) {
    const auto [partner, pair, is_first] = pairing_of(i, problem.rotary_dim, problem.interleaved);
    const auto [cos, sin] = rotations[pair];
    x[i] = cpu::round_to(type, rotated(before[i], before[partner], cos, is_first ? -sin : sin));
  }
}

Rotations rotations_of(const Problem& problem, int row, int column) {
  Rotations rotations;
  const auto position = static_cast<u64>(problem.positions.at(row, column));
  for (int pair = 0; pair < problem.rotary_dim / 2; ++pair) {
    rotations[pair] = rotation_by(position * problem.frequencies.turns[pair], problem.frequencies.magnitude);
  }
  return rotations;
}

void run_token(const Problem& problem, int row, int column) {
  const Rotations rotations = rotations_of(problem, row, column);
  const i64 slot = problem.has_cache() ? problem.slots.at(row, column) : 0;
  const int parts = !problem.has_cache() ? 2 : slot >= 0 && slot < problem.slot_count ? 3 : 1;
  for (int index = 0; index < parts; ++index) {
    const Heads& part = problem.parts[index];
    const i64 page = part.out.shape[1];
    for (int head = 0; head < part.in.shape[2]; ++head) {
      Channels x = read_head(part.in, row, column, head);
      if (index < 2 && problem.normalizes) normalize(x, part, problem);
      if (index < 2) rotate(x, part.in.dtype, rotations, problem);

      const i64 to = part.cached ? head_offset(part.out, slot / page, slot % page, head)
                                 : head_offset(part.out, row, column, head);
      const DType type = part.out.dtype;
      for (int i = 0; i < part.in.shape[3]; ++i) {
        cpu::store(part.out.data, type, to + i,
                   is_fp8(type) ? quantize::rescaled(x[i], part.scale.f32_or(head, 1), type) : x[i]);
      }
    }
  }
}

/// The CPU can read the slots. On a GPU, two tokens in one slot would race.
void check_slots(const Problem& problem, i64 columns) {
  std::unordered_map<i64, i64> tokens;
  for (i64 token = 0; token < problem.tokens(); ++token) {
    const i64 slot = problem.slots.at(static_cast<int>(token / columns), static_cast<int>(token % columns));
    if (slot < 0 || slot >= problem.slot_count) continue;
    if (const auto [first, is_new] = tokens.try_emplace(slot, token); !is_new) {
      fail(Error::Kind::value, "tokens ", first->second, " and ", token, " both name slot ", slot,
           "; each needs its own");
    }
  }
}

/// `which` is 0 for q and 1 for k. `sums` are those of the bundle's chain.
void differentiate_bundle(const BackwardProblem& problem, int which, int bundle, rows::Values& sums) {
  const Problem& reverse = problem.reverse;
  const Heads& part = reverse.parts[which];
  const int token = bundle / problem.bundles(which);
  const auto row = static_cast<int>(token / part.in.shape[1]);
  const auto column = static_cast<int>(token % part.in.shape[1]);
  const Rotations rotations = rotations_of(reverse, row, column);
  const int first = bundle % problem.bundles(which) * bundle_heads;
  for (int head = first; head < first + bundle_heads && head < part.in.shape[2]; ++head) {
    const Channels x = read_head(problem.inputs[which], row, column, head);
    Channels grad = read_head(part.in, row, column, head);
    rotate(grad, DType::f32, rotations, reverse);
    Channels weight = {};
    rows::NormSums head_sums;
    for (int i = 0; i < problem.dim(); ++i) {
      weight[i] = cpu::load(part.weight, i) + reverse.weight_offset;
      head_sums.add(x[i], grad[i], weight[i]);
    }
    const rows::NormGradient gradient(head_sums, 1 / static_cast<float>(problem.dim()), reverse.eps);
    const i64 to = head_offset(part.out, row, column, head);
    for (int i = 0; i < problem.dim(); ++i) {
      cpu::store(part.out.data, part.out.dtype, to + i, gradient.of_x(x[i], grad[i], weight[i]));
      sums[i] = gradient.add_to_weight(sums[i], x[i], grad[i]);
    }
  }
}

}  // namespace

void run_cpu(const Problem& problem) {
  const i64 columns = problem.parts[0].in.shape[1];
  if (problem.has_cache()) check_slots(problem, columns);
  cpu::parallel_for(problem.tokens(), [&](i64 token) {
    run_token(problem, static_cast<int>(token / columns), static_cast<int>(token % columns));
  });
}

void run_cpu(const BackwardProblem& problem) {
  const int chains = rows::part_threads / lanes_for(problem.dim());
  for (int which = 0; which < 2; ++which) {
    const auto add = [&](int bundle, rows::Values& sums) { differentiate_bundle(problem, which, bundle, sums); };
    const auto bundles = static_cast<int>(problem.reverse.tokens() * problem.bundles(which));
    const rows::Values total = rows::sum_in_chains(bundles, chains, problem.dim(), add);
    const rows::WeightGradient& out = problem.grad_weights[which];
    for (int i = 0; problem.sums_weights && i < problem.dim(); ++i) cpu::store(out.data, out.dtype, i, total[i]);
  }
}

}  // namespace samebits::ops::rope
