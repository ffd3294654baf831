// MXFP8 operands. Hopper has no block-scaled MMA, so they are dequantized to BF16, which holds an FP8 times a power of
// 2 exactly, and both back ends then see a BF16 problem. Blackwell multiplies an MXFP8 q and k as they are. Its v is
// still dequantized: the MMA would take it only under E4M3 weights, in blocks that line up with the tiles.
#pragma once

#include "ops/attention/problem.h"
#include "runtime/plan.h"

namespace samebits::ops::attention {

/// The rules for formats and axes. Each operand has passed `check::operand`.
void check_mxfp8(const Operand& q, const Operand& k, const Operand& v);

/// The BF16 copy of an MXFP8 operand, with no memory yet. The TMA unit can address its rows.
MutableTensorView dequantized_view(const Operand& operand);

/// Gives the MXFP8 operands BF16 copies in the workspace. `first` is 0 for q, k and v, and 2 for v alone.
Problem with_copies(Problem problem, runtime::Plan& plan, int first = 0);

}  // namespace samebits::ops::attention
