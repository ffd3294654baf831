// Attention on the CPU, in the GPU's order of tiles and segments. Dot products are FP32 FMAs in place of tensor-core
// steps. Rows share the work of reading K and V, and nothing else, so a row's bits don't depend on its neighbours.
#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numbers>
#include <vector>

#include "common/checks.h"
#include "cpu/formats.h"
#include "cpu/lanes.h"
#include "cpu/machine.h"
#include "cpu/threads.h"
#include "ops/attention/cpu/tile.h"
#include "ops/attention/problem.h"

namespace samebits::ops::attention {
namespace {

constexpr i64 rows_per_task = 64;
constexpr float log2_e = std::numbers::log2e_v<float>;

/// One query of one head.
struct Row {
  int index;
  int head;
  Range visible;  // empty for a padded row
  StepRules rules;
  float query[max_head_dim];
  Partial segment;
  Partial total;
};

i64 offset_of(const View4& view, i64 batch, i64 row, i64 head) {
  return batch * view.stride[0] + row * view.stride[1] + head * view.stride[2];
}

template <DType type>
void read_row_as(const View4& view, i64 offset, float* to, i64 to_stride) {
  for (i64 d = 0; d < view.shape[3]; ++d) to[d * to_stride] = cpu::load(view.data, type, offset + d * view.stride[3]);
}

void read_row(const View4& view, i64 offset, float* to, i64 to_stride = 1) {
  switch (view.dtype) {
    case DType::bf16: return read_row_as<DType::bf16>(view, offset, to, to_stride);
    case DType::f16: return read_row_as<DType::f16>(view, offset, to, to_stride);
    case DType::e4m3: return read_row_as<DType::e4m3>(view, offset, to, to_stride);
    default: return read_row_as<DType::e5m2>(view, offset, to, to_stride);
  }
}

Step* best_step() {
#ifdef __x86_64__
  if (cpu::has_avx2()) return step_avx2;
#endif
  return step_portable;
}

/// Adds a finished segment to the total of the later ones.
void fold(const Partial& segment, int value_dim, Partial& total) {
  const float reference = greater(total.reference, segment.reference);
  const float kept = cpu::exp2(total.reference - reference);
  const float added = cpu::exp2(segment.reference - reference);
  total.reference = reference;
  total.divisor = std::fma(total.divisor, kept, segment.divisor * added);
  total.mass = std::fma(total.mass, kept, segment.mass * added);
  for (int d = 0; d < value_dim; ++d) total.out[d] = std::fma(total.out[d], kept, segment.out[d] * added);
}

/// Some rows of one sequence that read the same KV head. They are numbered by query, and then by head.
struct Share {
  int sequence;
  i64 first;
  i64 count;
};

/// Cuts every sequence's rows into shares.
std::vector<Share> share_out(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  const i64 group = problem.heads() / problem.kv_heads();
  std::vector<Share> shares;
  for (int index = 0; index < sequences.count_with_padding(); ++index) {
    const Range rows = sequences[index].rows;
    for (i64 first = rows.begin * group; first < rows.end * group; first += rows_per_task) {
      shares.push_back({index, first, lesser(rows_per_task, rows.end * group - first)});
    }
  }
  std::ranges::reverse(shares);  // the longest causal rows go first
  return shares;
}

/// The work of one share for one KV head.
class Task {
 public:
  Task(const Problem& problem, const Share& share, int kv_head)
      : problem_(problem),
        sequence_(problem.sequences[share.sequence]),
        q_batch_(problem.sequences.q_batch(share.sequence)),
        kv_batch_(problem.sequences.kv_batch(share.sequence)),
        kv_head_(kv_head),
        rows_(share.count) {
    const int group = problem.heads() / problem.kv_heads();
    for (i64 number = share.first; Row& row : rows_) {
      row.index = static_cast<int>(number / group);
      row.head = kv_head * group + static_cast<int>(number++ % group);
      if (!sequence_.queries.contains(row.index)) continue;
      row.visible = sequence_.visible(row.index);
      const float scale = problem.scale * problem.q_scale.f32_or(row.head, 1) * problem.k_scale.f32_or(kv_head, 1);
      row.rules = step_rules(weight_type(problem.q.dtype, problem.v.dtype), static_cast<int>(problem.q.shape[3]),
                             static_cast<int>(problem.v.shape[3]), scale, problem.softcap);
      read_row(problem.q, offset_of(problem.q, q_batch_, row.index, row.head), row.query);
    }
  }

  void attend() {
    Step* const step = best_step();
    const Range keys = sequence_.visible_to_any({rows_.front().index, rows_.back().index + 1});
    const Range tiles = tiles_of_keys(keys);
    if (tiles.empty()) return;
    const auto buffer = std::make_unique<KeyTile>();

    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      cpu::allow_interrupt();
      const Range positions = keys_of_tile(tile);
      read_keys(intersect(keys, positions), *buffer);
      for (Row& row : rows_) {
        const Range visible = intersect(row.visible, positions);
        if (visible.empty()) continue;
        const Range slots = {visible.begin - positions.begin, visible.end - positions.begin};
        step(row.rules, row.query, *buffer, slots, row.segment);
        if (tile % tiles_per_segment == 0 || visible.begin == row.visible.begin) {
          fold(row.segment, row.rules.value_dim, row.total);
          row.segment = {};
        }
      }
    }
  }

  /// Returns the bits of the largest |out|. As integers they have the order of the numbers, with NaN on top.
  [[nodiscard]] u32 write() const {
    u32 amax = 0;
    for (const Row& row : rows_) amax = greater(amax, write(row));
    return amax;
  }

 private:
  void read_keys(Range positions, KeyTile& tile) const {
    for (int position = positions.begin; position < positions.end; ++position) {
      const auto [page, row] = problem_.pages.find(kv_batch_, position + sequence_.key_row);
      const int slot = position % key_tile;
      if (page < 0) {
        for (auto& along_keys : tile.k) along_keys[slot] = 0;
        std::ranges::fill(tile.v[slot], 0.0F);
        continue;
      }
      read_row(problem_.k, offset_of(problem_.k, page, row, kv_head_), &tile.k[0][slot], std::ssize(tile.k[0]));
      read_row(problem_.v, offset_of(problem_.v, page, row, kv_head_), tile.v[slot]);
    }
  }

  [[nodiscard]] u32 write(const Row& row) const {
    // The sink is one more term of the sums. No sink is a sink of −inf, whose weight is 0.
    const Partial& total = row.total;
    const float sink = problem_.sinks ? cpu::load(problem_.sinks, row.head) : -HUGE_VALF;
    const float maximum = greater(total.reference, sink * log2_e);
    const bool lost = is_beyond_precision(total.reference);
    const float weight = lost ? NAN : cpu::exp2(total.reference - maximum);
    const float sink_weight = cpu::exp2(sink * log2_e - maximum);
    const bool blind = total.divisor == 0 && !lost;

    if (problem_.has_lse) {
      const float lse = (maximum + std::log2(std::fma(total.mass, weight, sink_weight))) * std::numbers::ln2_v<float>;
      cpu::store(problem_.lse.data, DType::f32, offset_of(problem_.lse, q_batch_, row.index, row.head),
                 blind ? sink : lse);
    }

    const float normalizer = weight / std::fma(total.divisor, weight, sink_weight);
    const float v_scale = problem_.v_scale.f32_or(kv_head_, 1);
    const float out_scale =
        problem_.out_scale_on_device != nullptr ? *problem_.out_scale_on_device : problem_.out_scale;
    const i64 offset = offset_of(problem_.out, q_batch_, row.index, row.head);
    u32 amax = 0;
    for (i64 d = 0; d < problem_.out.shape[3]; ++d) {
      const float out = blind ? 0 : total.out[d] * normalizer * v_scale + 0.0F;  // −0 + 0 is +0
      amax = greater(amax, std::bit_cast<u32>(std::abs(out)));
      cpu::store(problem_.out.data, problem_.out.dtype, offset + d, out * out_scale);
    }
    return amax;
  }

  const Problem& problem_;
  Sequence sequence_;
  int q_batch_;
  int kv_batch_;
  int kv_head_;
  std::vector<Row> rows_;
};

}  // namespace

StepRules step_rules(DType weights, int head_dim, int value_dim, float scale, float softcap) {
  const cpu::Encoding format = cpu::encoding_of(weights);
  const bool capped = softcap > 0;
  const float scale_log2 = (capped ? softcap : scale) * log2_e;
  const float sign = scale_log2 == 0 ? 0 : std::copysign(1.0F, scale_log2);
  return {
      .head_dim = head_dim,
      .value_dim = value_dim,
      .capped = capped,
      .factor = capped ? scale / softcap : sign,
      .scale = scale_log2 == 0 ? 1 : std::abs(scale_log2),
      .fp8 = is_fp8(weights),
      .least_normal = cpu::power_of_two(format.min_exponent()),
      .rounder = cpu::power_of_two(23 - format.fraction_bits),
      .largest = cpu::widen(weights, format.largest),
      .overflow = cpu::round_to(weights, HUGE_VALF),
  };
}

void run_cpu(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  check::rising_on_host("q_offsets", sequences.q_offsets, sequences.count + 1, sequences.q_rows);
  check::rising_on_host("kv_offsets", sequences.kv_offsets, sequences.count + 1, sequences.kv_rows);
  const std::vector<Share> shares = share_out(problem);
  std::vector<u32> maxima(shares.size() * problem.kv_heads());

  cpu::parallel_for(std::ssize(maxima), [&](i64 index) {
    Task task(problem, shares[index % std::ssize(shares)], static_cast<int>(index / std::ssize(shares)));
    task.attend();
    maxima[index] = task.write();
  });
  const u32 amax = maxima.empty() ? 0 : std::ranges::max(maxima);
  if (problem.amax != nullptr) cpu::store(problem.amax, DType::f32, 0, std::bit_cast<float>(amax));
}

}  // namespace samebits::ops::attention
