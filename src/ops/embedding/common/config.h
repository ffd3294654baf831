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

  /// Most batches have one axis, which saves two divisions and most multiplications.
  [[nodiscard]] constexpr bool is_flat() const { return batch.extents[0].value() == batch.rows; }
  [[nodiscard]] constexpr rows::Row row_of(int token) const {
    return is_flat() ? rows::Row{{token, 0, 0}} : batch[token];
  }
  [[nodiscard]] constexpr i64 id_of(int token) const { return ids.index_or(row_of(token), 0); }
  [[nodiscard]] constexpr bool is_in_table(i64 id) const { return static_cast<u64>(id) < static_cast<u32>(table_rows); }
  [[nodiscard]] constexpr bool has_gradient(i64 id) const { return is_in_table(id) && static_cast<int>(id) != padding; }
  [[nodiscard]] constexpr void* table_row(i64 id) const { return table.at({{static_cast<int>(id), 0, 0}}); }
};

/// A warp's work is at least this many elements of a row.
inline constexpr int least_span = 256;

struct LookUpConfig {
  rows::Shape shape;
  DType table, out;

  SB_KERNEL(embedding::embedding, "ops/embedding/gpu/look_up.cuh", shape, table, out);
};

struct GroupConfig {
  DType ids;

  static constexpr int threads = 512;  // and as many ids in a block's range

  SB_KERNEL(embedding::group_tokens, "ops/embedding/gpu/group.cuh", ids);
};

struct SumConfig {
  rows::Shape shape;
  DType grad, table;

  SB_KERNEL(embedding::embedding_backward, "ops/embedding/gpu/sum.cuh", shape, grad, table);
};

/// A token's group is that of all tokens with its id.
struct alignas(16) Membership {
  int id;
  int start;  // of the group, in `Params::sorted`
  int count;  // of the group's tokens; 0 if the token has no gradient
  int rank;   // how many of them come before this one
};

struct Params {
  Problem problem;
  core::Divisor spans;  // in a row
  u32 items = 0;        // a warp takes one at a time

  // The backward pass's workspace.
  int* sorted = nullptr;              // the tokens that have a gradient, by id and then in their own order
  Membership* memberships = nullptr;  // of each token
  bool* is_used = nullptr;            // for each id, whether it has a group
};

}  // namespace samebits::ops::embedding
