// A weight's gradient on the host, in the order of common/chains.h.
#pragma once

#include "ops/rows/common/chains.h"
#include "ops/rows/cpu/values.h"

namespace samebits::ops::rows {

/// Calls `add(row, sums)` for every row, where `sums` are the `length` sums of its chain, and returns their total.
Values sum_in_chains(int rows, int chains_in_part, int length, const std::function<void(int row, Values& sums)>& add);

}  // namespace samebits::ops::rows
