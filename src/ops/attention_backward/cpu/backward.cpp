// Attention's backward pass on the CPU: a sweep for dQ, and one for dK and dV. P and dS stay in FP32.
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "cpu/formats.h"
#include "cpu/lanes.h"
#include "cpu/machine.h"
#include "cpu/threads.h"
#include "ops/attention_backward/cpu/tile.h"
#include "ops/attention_backward/problem.h"

namespace samebits::ops::attention_backward {
namespace {

constexpr int rows_per_task = 64;

/// A row of `[B, S, H, D]`.
struct Place {
  int batch;
  int row;
  int head;
};

template <DType type>
void read_row_as(const View4& view, Place at, float* to) {
  const i64 offset = offset_of(view, at.batch, at.row, at.head);
  for (i64 d = 0; d < view.shape[3]; ++d) to[d] = cpu::load(view.data, type, offset + d * view.stride[3]);
}

void read_row(const View4& view, Place at, float* to) {
  view.dtype == DType::bf16 ? read_row_as<DType::bf16>(view, at, to) : read_row_as<DType::f16>(view, at, to);
}

void read_into_tile(const View4& view, Place at, int slot, Matrix& matrix) {
  read_row(view, at, matrix.rows[slot]);
  for (i64 d = 0; d < view.shape[3]; ++d) matrix.columns[d][slot] = matrix.rows[slot][d];
}

void write_row(const View4& view, Place at, const float* sums, float scale) {
  const i64 offset = offset_of(view, at.batch, at.row, at.head);
  for (i64 d = 0; d < view.shape[3]; ++d) {
    cpu::store(view.data, view.dtype, offset + d, sums[d] * scale + 0.0F);  // −0 + 0 is +0
  }
}

/// Fills in one head's statistics, and sums the gradient of its sink.
void prepare_head(const Problem& problem, const RowStatistics& statistics, int head) {
  const float sink = problem.sinks ? cpu::load(problem.sinks, head) * log2_e : 0;
  double grad_sink = 0;
  for (int token = 0; token < statistics.tokens; ++token) {
    cpu::allow_interrupt();
    const Place at = {token / statistics.length, token % statistics.length, head};
    const auto number = [&](const View4& view) {
      return cpu::load(view.data, DType::f32, offset_of(view, at.batch, at.row, head));
    };
    float out[max_head_dim];
    float grad[max_head_dim];
    read_row(problem.out, at, out);
    read_row(problem.grad_out, at, grad);
    // A padded row's output is 0, and its gradient may hold anything.
    float delta = 0;
    for (i64 d = 0; d < problem.out.shape[3]; ++d) delta += out[d] == 0 ? 0 : out[d] * grad[d];
    if (problem.grad_lse.data != nullptr) delta -= number(problem.grad_lse);

    const float lse = number(problem.lse) * log2_e;
    statistics.lse[statistics.index(at.batch, at.row, head)] = lse;
    statistics.delta[statistics.index(at.batch, at.row, head)] = delta;
    if (lse != -HUGE_VALF) grad_sink -= cpu::exp2(sink - lse) * delta;
  }
  if (const Vector& to = problem.grad_sinks) {
    cpu::store(const_cast<void*>(to.data), to.dtype, head * to.stride, static_cast<float>(grad_sink));
  }
}

Step* best_step() {
#ifdef __x86_64__
  if (cpu::has_avx2()) return step_avx2;
#endif
  return step_portable;
}

class Sweep {
 public:
  /// The resident side is that of the keys, or that of the queries.
  Sweep(const Problem& problem, const RowStatistics& statistics, bool keys)
      : problem_(problem),
        statistics_(statistics),
        keys_(keys),
        sequences_(keys ? transposed(problem.sequences) : problem.sequences),
        rules_{static_cast<int>(problem.q.shape[3]), static_cast<int>(problem.v.shape[3]), keys, problem.scale,
               problem.softcap} {}

  void run() const {
    std::vector<Block> blocks;
    for (int index = 0; index < sequences_.count_with_padding(); ++index) {
      const Range rows = sequences_[index].rows;
      for (int first = rows.begin; first < rows.end; first += rows_per_task) {
        blocks.push_back({index, {first, lesser(first + rows_per_task, rows.end)}});
      }
    }
    if (!keys_) std::ranges::reverse(blocks);  // the longest causal rows go first
    const i64 heads = x_of(keys_).shape[2];
    cpu::parallel_for(std::ssize(blocks) * heads,
                      [&](i64 index) { run_block(blocks[index / heads], static_cast<int>(index % heads)); });
  }

 private:
  struct Block {
    int sequence;
    Range rows;
  };

  [[nodiscard]] const View4& x_of(bool keys) const { return keys ? problem_.k : problem_.q; }
  [[nodiscard]] const View4& y_of(bool keys) const { return keys ? problem_.v : problem_.grad_out; }

  void run_block(const Block& block, int head) const {
    const int batch = sequences_.q_batch(block.sequence);
    std::vector<ResidentRow> rows(block.rows.size());
    for (int index = block.rows.begin; ResidentRow& row : rows) {
      read_row(x_of(keys_), {batch, index, head}, row.x);
      read_row(y_of(keys_), {batch, index++, head}, row.y);
    }
    const int group = problem_.group();
    const Range streamed = keys_ ? Range{head * group, (head + 1) * group} : Range{head / group, head / group + 1};
    for (int other = streamed.begin; other < streamed.end; ++other) stream(block, head, other, rows);

    for (int index = block.rows.begin; const ResidentRow& row : rows) {
      const Place at = {batch, index++, head};
      write_row(keys_ ? problem_.grad_k : problem_.grad_q, at, row.grad_x, problem_.scale);
      if (keys_) write_row(problem_.grad_v, at, row.grad_y, 1);
    }
  }

  /// Adds the terms of one streamed head.
  void stream(const Block& block, int head, int streamed_head, std::vector<ResidentRow>& rows) const {
    Step* const step = best_step();
    const Sequence sequence = sequences_[block.sequence];
    const Range seen = sequence.visible_to_any(block.rows);
    const Range real = intersect(block.rows, sequence.queries);
    const auto tile = std::make_unique<Tile>();

    for (int first = seen.begin; first < seen.end; first += tile_rows) {
      cpu::allow_interrupt();
      const Range slots = {0, lesser(tile_rows, seen.end - first)};
      for (int slot = 0; slot < slots.end; ++slot) {
        const Place at = {sequences_.kv_batch(block.sequence), first + slot + sequence.key_row, streamed_head};
        read_into_tile(x_of(!keys_), at, slot, tile->x);
        read_into_tile(y_of(!keys_), at, slot, tile->y);
        if (keys_) copy_statistics(at, {slot, slot + 1}, *tile);
      }
      for (int index = real.begin; index < real.end; ++index) {
        const Range visible = sequence.visible(index);
        const Range own = intersect(slots, {visible.begin - first, visible.end - first});
        if (own.empty()) continue;
        if (!keys_) copy_statistics({sequences_.q_batch(block.sequence), index, head}, own, *tile);
        step(rules_, *tile, own, rows[index - block.rows.begin]);
      }
    }
  }

  void copy_statistics(Place query, Range slots, Tile& tile) const {
    const int index = statistics_.index(query.batch, query.row, query.head);
    std::fill(tile.lse + slots.begin, tile.lse + slots.end, statistics_.lse[index]);
    std::fill(tile.delta + slots.begin, tile.delta + slots.end, statistics_.delta[index]);
  }

  const Problem& problem_;
  RowStatistics statistics_;
  bool keys_;
  Sequences sequences_;
  StepRules rules_;
};

}  // namespace

void run_cpu(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  check::rising_on_host("q_offsets", sequences.q_offsets, sequences.count + 1, sequences.q_rows);
  check::rising_on_host("kv_offsets", sequences.kv_offsets, sequences.count + 1, sequences.kv_rows);

  std::vector<float> lse(i64{problem.tokens()} * problem.heads());
  std::vector<float> delta(lse.size());
  const RowStatistics statistics = {lse.data(), delta.data(), problem.tokens(), sequences.q_rows};
  cpu::parallel_for(problem.heads(), [&](i64 head) { prepare_head(problem, statistics, static_cast<int>(head)); });
  Sweep(problem, statistics, true).run();
  Sweep(problem, statistics, false).run();
}

}  // namespace samebits::ops::attention_backward
