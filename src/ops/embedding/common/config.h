#pragma once

#include "ops/rows/common/config.h"

namespace samebits::ops::embedding {

/// A checked call of either pass.
struct Problem {
  rows::Batch batch;  // a row for each token
  rows::Tensor ids;
  rows::Tensor rows;   // the result, or its gradient
  rows::Tensor table;  // the weight, or its gradient, with its rows along the first axis
  int table_rows = 0;
  int padding = -1;

  [[nodiscard]] constexpr i64 id_of(int token) const { return ids.index_or(batch[token], 0); }
  [[nodiscard]] constexpr bool is_in_table(i64 id) const { return id >= 0 && id < table_rows; }
  [[nodiscard]] constexpr bool has_gradient(i64 id) const { return is_in_table(id) && id != padding; }
  [[nodiscard]] constexpr void* table_row(i64 id) const { return table.at({{static_cast<int>(id), 0, 0}}); }
};

/// A warp's work is at least this many elements of a row.
inline constexpr int least_span = 128;

struct LookUpConfig {
  rows::Shape shape;
  DType table, out;

  SB_KERNEL(embedding::embedding, "ops/embedding/gpu/look_up.cuh", shape, table, out);
};

struct GroupConfig {
  static constexpr int threads = 512;  // and as many ids in a block's range

  SB_KERNEL(embedding::group_tokens, "ops/embedding/gpu/group.cuh");
};

struct SumConfig {
  rows::Shape shape;
  DType grad, table;

  SB_KERNEL(embedding::embedding_backward, "ops/embedding/gpu/sum.cuh", shape, grad, table);
};

/// One id's tokens in `Params::sorted`.
struct alignas(8) Group {
  int start;
  int count;
};

struct Params {
  Problem problem;
  core::Divisor spans;  // in a row
  u32 items = 0;        // a warp takes one at a time

  // The backward pass's workspace.
  int* sorted = nullptr;    // the tokens that have a gradient, by id and then in their own order
  Group* led_by = nullptr;  // for each token, the group that it is the first of, or an empty one
  bool* is_used = nullptr;  // for each id, whether it has a group
};

}  // namespace samebits::ops::embedding
