#include <array>
#include <unordered_map>

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/quantize/spec.h"
#include "ops/rope/problem.h"
#include "samebits/text.h"

namespace samebits::ops::rope {
namespace {

using Channels = std::array<float, max_dim>;
using Rotations = std::array<Rotation, max_dim / 2>;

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

void run_token(const Problem& problem, int row, int column) {
  Rotations rotations;
  const auto position = static_cast<u64>(problem.positions.at(row, column));
  for (int pair = 0; pair < problem.rotary_dim / 2; ++pair) {
    rotations[pair] = rotation_by(position * problem.frequencies.turns[pair], problem.frequencies.magnitude);
  }
  const i64 slot = problem.has_cache() ? problem.slots.at(row, column) : 0;
  const int parts = !problem.has_cache() ? 2 : slot >= 0 && slot < problem.slot_count ? 3 : 1;
  for (int index = 0; index < parts; ++index) {
    const Heads& part = problem.parts[index];
    const i64 page = part.out.shape[1];
    for (int head = 0; head < part.in.shape[2]; ++head) {
      Channels x = {};
      const i64 from = head_offset(part.in, row, column, head);
      for (int i = 0; i < part.in.shape[3]; ++i) x[i] = cpu::load(part.in.data, part.in.dtype, from + i);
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

}  // namespace

void run_cpu(const Problem& problem) {
  const i64 columns = problem.parts[0].in.shape[1];
  if (problem.has_cache()) check_slots(problem, columns);
  cpu::parallel_for(problem.tokens(), [&](i64 token) {
    run_token(problem, static_cast<int>(token / columns), static_cast<int>(token % columns));
  });
}

}  // namespace samebits::ops::rope
