#include "ops/attention/check_sequences.h"

#include <optional>

#include "common/checks.h"
#include "samebits/text.h"

namespace samebits::ops::attention {
namespace {

using enum Error::Kind;

/// Nothing reads the stand-in for a null pointer: a call refuses one unless its array is empty.
const void* non_null(const void* data) {
  static constexpr i64 stand_in = 0;
  return data != nullptr ? data : &stand_in;
}

Vector index_vector(const char* name, const std::optional<TensorView>& view, i64 length, Device device) {
  Vector vector = check::vector(name, view, length, {DType::i32, DType::i64}, device);
  if (view) vector.data = non_null(vector.data);
  return vector;
}

int window_side(const char* side, std::optional<std::int64_t> keys) {
  if (keys && *keys < 0) {
    fail(value, "window's ", side, " side is ", *keys,
         "; it must not be negative (None, or empty, leaves a side open)");
  }
  return static_cast<int>(lesser<i64>(keys.value_or(open_side), open_side));
}

i64 count_sequences(const TensorView& q, const std::optional<TensorView>& offsets) {
  if (!offsets) {
    if (q.rank() != 4) fail(value, "q has shape ", q.shape, "; without q_offsets it must be [B, S, H, D]");
    return q.shape[0];
  }
  if (q.rank() != 3) fail(value, "q has shape ", q.shape, "; with q_offsets it must be packed, [T, H, D]");
  if (offsets->rank() != 1 || offsets->shape[0] < 1) {
    fail(value, "q_offsets has shape ", offsets->shape, "; it must be [B + 1], for B sequences");
  }
  return offsets->shape[0] - 1;
}

i64 paged_rows(const TensorView& k, const TensorView& table, i64 count, const AttentionOptions& options) {
  if (options.kv_offsets) fail(value, "page_table and kv_offsets are both given; k and v must be paged or packed");
  if (!options.kv_lens) fail(value, "page_table is given without kv_lens; paged k and v need their lengths");
  if (k.rank() != 4) fail(value, "k has shape ", k.shape, "; with page_table it must be [pages, page, Hkv, D]");
  if (k.shape[1] < 1) fail(value, "k has shape ", k.shape, "; a page must hold at least one key");
  check::tensor({"page_table", table}, {DType::i32, DType::i64}, k.device);
  if (table.rank() != 2 || table.shape[0] != count) {
    fail(value, "page_table has shape ", table.shape, "; it must be [", count,
         ", max_pages], with a row for each sequence");
  }
  return lesser<i64>(lesser<i64>(table.shape[1], max_length) * k.shape[1], max_length);
}

/// The most rows of K and V that one sequence can have.
i64 key_rows(const TensorView& k, i64 count, const AttentionOptions& options) {
  if (options.page_table) return paged_rows(k, *options.page_table, count, options);
  if (options.kv_offsets) {
    if (k.rank() != 3) fail(value, "k has shape ", k.shape, "; with kv_offsets it must be packed, [Tkv, Hkv, D]");
    return k.shape[0];
  }
  if (k.rank() != 4) fail(value, "k has shape ", k.shape, "; without kv_offsets it must be [B, Skv, Hkv, D]");
  if (k.shape[0] != count) {
    fail(value, "k has shape ", k.shape, " and q has ", count,
         " sequences; without page_table they must have the same batch");
  }
  return k.shape[1];
}

}  // namespace

Sequences describe_sequences(const TensorView& q, const TensorView& k, const AttentionOptions& options) {
  if (options.align != Align::bottom_right && options.align != Align::top_left) {
    fail(value, "align is ", static_cast<int>(options.align), "; it must be bottom_right or top_left");
  }
  const i64 count = count_sequences(q, options.q_offsets);
  if (count >= i64{1} << 31 || (count + 2) * q.shape[-2] >= i64{1} << 31) {
    fail(value, "q has ", count, " sequences and ", q.shape[-2], " heads; (sequences + 2) × heads must be under 2^31");
  }
  const int right = window_side("right", options.window.right);
  return {
      .count = static_cast<int>(count),
      .q_rows = static_cast<int>(q.shape[-3]),
      .kv_rows = static_cast<int>(key_rows(k, count, options)),
      .left = window_side("left", options.window.left),
      .right = options.causal ? 0 : right,
      .bottom_right = options.align == Align::bottom_right,
      .q_offsets = index_vector("q_offsets", options.q_offsets, count + 1, q.device),
      .q_starts = index_vector("q_starts", options.q_starts, count, q.device),
      .q_lens = index_vector("q_lens", options.q_lens, count, q.device),
      .kv_offsets = index_vector("kv_offsets", options.kv_offsets, count + 1, q.device),
      .kv_starts = index_vector("kv_starts", options.kv_starts, count, q.device),
      .kv_lens = index_vector("kv_lens", options.kv_lens, count, q.device),
      .kv_positions = index_vector("kv_positions", options.kv_positions, count, q.device),
  };
}

Pages describe_pages(const TensorView& k, const AttentionOptions& options) {
  if (!options.page_table) return {};
  const TensorView& table = *options.page_table;
  const auto stride = [&](int axis) { return table.shape[axis] > 1 ? table.strides[axis] : 0; };
  return {.table = {.data = non_null(table.data), .stride = stride(1), .dtype = table.dtype},
          .sequence_stride = stride(0),
          .count = static_cast<int>(k.shape[0]),
          .size = core::Divisor(static_cast<int>(k.shape[1]))};
}

}  // namespace samebits::ops::attention
