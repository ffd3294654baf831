// The order of a scan's arithmetic, which the kernels and the CPU back end share. Changing it changes results' bits.
//
// Elements form a hierarchy of groups by their index, counted from the start of their row or segment. A group is
// scanned by scanning each child alone, and then combining every value of a child with the last value of the child
// before it, on the left. So a value depends on no later element, and a sum of non-negative elements never decreases: a
// child ends on exactly the carry that the next one starts from.
#pragma once

#include "common/base.h"

namespace samebits::ops::scan {

/// Elements in a run, which one thread scans. It is odd, so that the runs of a warp start in different banks of shared
/// memory at any alignment; and just over a power of two, so that rows of such lengths nearly fill their pieces.
inline constexpr int run_length = 33;

/// Runs in a bundle, and bundles in a piece, which one thread block scans.
inline constexpr int inner_radix = 16;
inline constexpr int bundle_length = inner_radix * run_length;
inline constexpr int piece_runs = inner_radix * inner_radix;
inline constexpr int piece_length = piece_runs * run_length;

/// Children in each group above a piece, and the levels of such groups.
inline constexpr int outer_radix_bits = 5;
inline constexpr int outer_radix = 1 << outer_radix_bits;
inline constexpr int outer_levels = 5;

inline constexpr i64 max_length = i64{piece_length} << (outer_radix_bits * outer_levels);

/// Which child of its group at this outer level holds a row's piece number `piece`.
constexpr int outer_digit(i64 piece, int level) {
  return static_cast<int>(piece >> (outer_radix_bits * level)) & (outer_radix - 1);
}

}  // namespace samebits::ops::scan
