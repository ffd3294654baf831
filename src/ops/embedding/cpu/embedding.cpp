#include <algorithm>
#include <cstring>

#include "cpu/threads.h"
#include "ops/embedding/problem.h"
#include "ops/rows/cpu/values.h"
#include "samebits/text.h"

namespace samebits::ops::embedding {
namespace {

void check_ids(const Problem& problem) {
  for (int token = 0; token < problem.batch.rows; ++token) {
    if (const i64 id = problem.id_of(token); !problem.is_in_table(id)) {
      fail(Error::Kind::value, "ids has ", id, " for token ", token, "; it must be from 0 to ", problem.table_rows - 1);
    }
  }
}

}  // namespace

void look_up_on_cpu(const Problem& problem) {
  check_ids(problem);
  if (problem.batch.empty()) return;
  rows::for_each_row(problem.batch, [&](const rows::Row& row) {
    const auto id = static_cast<int>(problem.ids.index_or(row, 0));
    rows::write(problem.rows, row, rows::read(problem.table, {{id, 0, 0}}, problem.batch.length));
  });
}

void sum_on_cpu(const Problem& problem) {
  check_ids(problem);
  const int length = problem.batch.length;
  if (length == 0) return;
  std::vector<std::pair<int, int>> sorted;  // an id and a token
  for (int token = 0; token < problem.batch.rows; ++token) {
    if (const i64 id = problem.id_of(token); problem.has_gradient(id)) sorted.emplace_back(id, token);
  }
  std::ranges::sort(sorted);

  const rows::Batch table = {problem.table_rows, length, {core::Divisor(greater(problem.table_rows, 1))}};
  rows::for_each_row(table, [&](const rows::Row& row) {
    const auto group = std::ranges::equal_range(sorted, row.along[0], {}, &std::pair<int, int>::first);
    if (group.empty()) {
      std::memset(problem.table.at(row), 0, i64{length} * size_of(problem.table.dtype));
      return;
    }
    rows::Values sums(length);
    for (const auto& [id, token] : group) {
      cpu::allow_interrupt();
      const rows::Values grad = rows::read(problem.rows, problem.batch[token], length);
      for (int i = 0; i < length; ++i) sums[i] += grad[i];
    }
    rows::write(problem.table, row, sums);
  });
}

}  // namespace samebits::ops::embedding
