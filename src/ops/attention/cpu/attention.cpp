// Attention on the CPU, with the H100's bits: the steps of Hopper's kernel, on the models of its tensor core and its
// special-function unit.
#include <algorithm>
#include <utility>
#include <vector>

#include "common/checks.h"
#include "cpu/threads.h"
#include "ops/attention/cpu/softmax.h"
#include "ops/attention/cpu/tile.h"

namespace samebits::ops::attention {
namespace {

constexpr i64 rows_per_task = 64;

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

/// One query of one head.
struct Row {
  int index = 0;
  int head = 0;
  Range visible;  // empty for a padded row
  RowSoftmax segment;
  RowTotals totals;  // of the later segments
};

/// The work of one share for one KV head. `Type` is that of the weights.
template <DType Type>
class Task {
 public:
  Task(const Problem& problem, const Share& share, int kv_head)
      : problem_(problem),
        sequence_(problem.sequences[share.sequence]),
        q_batch_(problem.sequences.q_batch(share.sequence)),
        kv_head_(kv_head),
        v_dim_(problem.v.shape[3]),
        rows_(share.count),
        tile_(problem, problem.sequences.kv_batch(share.sequence), kv_head, sequence_.key_row),
        queries_(problem.q.dtype, static_cast<int>(share.count), static_cast<int>(problem.q.shape[3])),
        weights_(Type, static_cast<int>(share.count), key_tile),
        sums_(share.count * v_dim_),
        folded_(share.count * v_dim_) {
    for (int key = 0; key < key_tile; ++key) cpu::store(ones_.row(0), Type, key, 1);
    const int group = problem.heads() / problem.kv_heads();
    const RowReader reader(problem.q, problem.q.dtype);
    for (int i = 0; i < share.count; ++i) {
      Row& row = rows_[i];
      row.index = static_cast<int>((share.first + i) / group);
      row.head = kv_head * group + static_cast<int>((share.first + i) % group);
      if (!sequence_.queries.contains(row.index)) continue;
      row.visible = sequence_.visible(row.index);
      const float scale = problem.scale * problem.q_scale.f32_or(row.head, 1) * problem.k_scale.f32_or(kv_head, 1);
      row.segment = RowSoftmax(scale, problem.softcap);
      reader.read(offset_of(problem.q, q_batch_, row.index, row.head), queries_.row(i));
    }
  }

  /// Returns the bits of the largest |out|. As integers they have the order of the numbers, with NaN on top.
  u32 run() {
    const Range keys = sequence_.visible_to_any({rows_.front().index, rows_.back().index + 1});
    const Range tiles = tiles_of_keys(keys);
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      cpu::allow_interrupt();
      attend(intersect(keys, keys_of_tile(tile)));
      if (tile % tiles_per_segment == 0 || tile == tiles.begin) fold();
    }
    u32 amax = 0;
    for (int i = 0; i < std::ssize(rows_); ++i) amax = greater(amax, write(rows_[i], &folded_[i * v_dim_]));
    return amax;
  }

 private:
  static constexpr int block = cpu::block_bytes / size_of(Type);

  static Range slots_of(Range positions) { return {positions.begin % key_tile, (positions.end - 1) % key_tile + 1}; }

  /// Takes some keys of one tile. What no row sees would only add zeros, and is skipped.
  void attend(Range keys) {
    const auto visible = [&](int i) { return intersect(rows_[i].visible, keys); };
    Range rows = {0, static_cast<int>(rows_.size())};
    while (!rows.empty() && visible(rows.begin).empty()) ++rows.begin;
    while (!rows.empty() && visible(rows.end - 1).empty()) --rows.end;
    if (rows.empty()) return;

    tile_.read_keys(keys);
    const Range slots = slots_of(keys);
    scratch_.assign(i64{rows.size()} * key_tile, 0);
    cpu::multiply_add(queries_.panel(rows.begin, rows.end), tile_.keys.panel(slots.begin, slots.end), queries_.depth(),
                      &scratch_[slots.begin], key_tile);
    for (int i = rows.begin; i < rows.end; ++i) {
      float* scores = &scratch_[i64{i - rows.begin} * key_tile];
      rows_[i].segment.template weigh<Type>(scores, slots_of(visible(i)), weights_.row(i));
    }

    tile_.read_values(keys);
    if (tile_.values_are_finite()) return add_values(rows, slots);
    // A weight of 0 would not hide an infinity or NaN, so each row gets only the values that it sees.
    for (int i = rows.begin; i < rows.end; ++i) {
      tile_.read_values(visible(i));
      add_values({i, i + 1}, slots);
    }
  }

  /// In 16 bits the tensor core's accumulator carries the segment's sums. In FP8 it starts each tile from zero.
  void add_values(Range rows, Range slots) {
    const int first = slots.begin / block * block;
    const int depth = round_up(slots.end, block) - first;
    const cpu::Panel weights = weights_.panel(rows.begin, rows.end, first);
    const cpu::Panel values = tile_.values.panel(0, static_cast<int>(v_dim_), first);
    if constexpr (is_fp8(Type)) {
      scratch_.assign(rows.size() * v_dim_, 0);
      cpu::multiply_add(weights, values, depth, scratch_.data(), v_dim_);
      float rounded[rows_per_task] = {};
      cpu::multiply_add(ones_.panel(), weights, depth, rounded, 0);
      for (int i = 0; i < rows.size(); ++i) {
        rows_[rows.begin + i].segment.promote(rounded[i], &scratch_[i * v_dim_], &sums_[(rows.begin + i) * v_dim_],
                                              v_dim_);
      }
    } else {
      for (int i = rows.begin; i < rows.end; ++i) rows_[i].segment.rescale(&sums_[i * v_dim_], v_dim_);
      cpu::multiply_add(weights, values, depth, &sums_[rows.begin * v_dim_], v_dim_);
    }
  }

  /// Adds each row's finished segment to the later ones.
  void fold() {
    for (i64 i = 0; Row& row : rows_) {
      const RowTotals added = row.segment.close();
      const Merge merge = Merge::of(row.totals.reference, added.reference);
      row.totals = merge(row.totals, added);
      for (const i64 end = i + v_dim_; i < end; ++i) folded_[i] = merge(folded_[i], std::exchange(sums_[i], 0));
    }
  }

  [[nodiscard]] u32 write(const Row& row, const float* sums) const {
    const float sink = problem_.sinks ? cpu::load(problem_.sinks, row.head) : negative_infinity();
    const Finish<is_fp8(Type)> finish(row.totals, true, sink, problem_.v_scale, kv_head_);
    if (problem_.has_lse) {
      cpu::store(problem_.lse.data, DType::f32, offset_of(problem_.lse, q_batch_, row.index, row.head), finish.lse);
    }
    const float out_scale =
        problem_.out_scale_on_device != nullptr ? *problem_.out_scale_on_device : problem_.out_scale;
    const i64 offset = offset_of(problem_.out, q_batch_, row.index, row.head);
    u32 amax = 0;
    for (i64 d = 0; d < v_dim_; ++d) {
      const float out = finish.blank ? 0 : finish(sums[d]);
      amax = greater(amax, bits_of(std::abs(out)));
      cpu::store(problem_.out.data, problem_.out.dtype, offset + d, out * out_scale);
    }
    return amax;
  }

  const Problem& problem_;
  Sequence sequence_;
  int q_batch_;
  int kv_head_;
  i64 v_dim_;
  std::vector<Row> rows_;
  KeyTile tile_;
  cpu::Matrix queries_;
  cpu::Matrix weights_;
  cpu::Matrix ones_{Type, 1, key_tile};  // their product with FP8 weights is the sum that divides
  std::vector<float> scratch_;           // a tile's scores, and then in FP8 its weighted values
  std::vector<float> sums_;              // of weighted values, in this segment
  std::vector<float> folded_;            // and in the later ones
};

u32 run_task(const Problem& problem, const Share& share, int kv_head) {
  switch (weight_type(problem.q.dtype, problem.v.dtype)) {
    case DType::bf16: return Task<DType::bf16>(problem, share, kv_head).run();
    case DType::f16: return Task<DType::f16>(problem, share, kv_head).run();
    default: return Task<DType::e4m3>(problem, share, kv_head).run();
  }
}

}  // namespace

void run_cpu(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  check::rising_on_host("q_offsets", sequences.q_offsets, sequences.count + 1, sequences.q_rows);
  check::rising_on_host("kv_offsets", sequences.kv_offsets, sequences.count + 1, sequences.kv_rows);
  const std::vector<Share> shares = share_out(problem);
  std::vector<u32> maxima(shares.size() * problem.kv_heads());

  cpu::parallel_for(std::ssize(maxima), [&](i64 index) {
    maxima[index] = run_task(problem, shares[index % std::ssize(shares)], static_cast<int>(index / std::ssize(shares)));
  });
  const u32 amax = maxima.empty() ? 0 : std::ranges::max(maxima);
  if (problem.amax != nullptr) cpu::store(problem.amax, DType::f32, 0, float_of(amax));
}

}  // namespace samebits::ops::attention
