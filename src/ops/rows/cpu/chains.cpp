#include "ops/rows/cpu/chains.h"

#include "cpu/threads.h"

namespace samebits::ops::rows {
namespace {

Values join(std::vector<Values> sums) {
  for (std::size_t step = 1; step < sums.size(); step *= 2) {
    for (std::size_t i = 0; i + step < sums.size(); i += 2 * step) {
      for (std::size_t column = 0; column < sums[i].size(); ++column) sums[i][column] += sums[i + step][column];
    }
  }
  return std::move(sums[0]);
}

}  // namespace

Values sum_in_chains(int rows, int chains_in_part, int length, const std::function<void(int row, Values& sums)>& add) {
  if (rows == 0) return Values(length);
  std::vector<Values> parts(parts_for(rows, chains_in_part));
  cpu::parallel_for(std::ssize(parts), [&](i64 part) {
    std::vector<Values> chains(chains_in_part, Values(length));
    for (i64 first = part * chains_in_part; first < rows; first += i64{max_parts} * chains_in_part) {
      cpu::allow_interrupt();
      for (int chain = 0; chain < chains_in_part && first + chain < rows; ++chain) {
        add(static_cast<int>(first + chain), chains[chain]);
      }
    }
    parts[part] = join(std::move(chains));
  });
  return join(std::move(parts));
}

}  // namespace samebits::ops::rows
