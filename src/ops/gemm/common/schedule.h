// The persistent tile scheduler's arithmetic, which the host can test. No result depends on it. The unit of work is an
// *item*: one output tile for each block of a cluster of the preferred shape.
#pragma once

#include "common/base.h"
#include "device/core/order.h"

namespace samebits::ops::gemm {

/// The work tile: the part of the output that a block computes in one iteration.
struct Tile {
  int outer;  // the two batch indices
  int inner;
  int matrix;  // `inner` as `b` counts it: in a grouped call, the group
  int row;
  int row_end;  // a cluster's spare block has no rows or no columns: it only loads its share for the others
  int column;
  int k_blocks;  // negative once the work is done
  // The rows belong to no group, and get zeros. Where groups cut K, it counts the last stage's tokens past the group.
  int zero_fill;
};

/// Tiles along M and N, each 1, 2 or 4. Ranks run along M first.
struct ClusterShape {
  int m = 1;
  int n = 1;

  [[nodiscard]] constexpr int size() const { return m * n; }
  [[nodiscard]] constexpr core::Coord place(int rank) const { return {rank & (m - 1), rank >> m / 2}; }

  /// The ranks that need the same tile of `a` as this one, and those that need the same tile of `b`.
  [[nodiscard]] constexpr u16 same_row(int rank) const {
    const int first_of_each_column = m == 1 ? 0xF : m == 2 ? 0x5 : 0x1;
    return static_cast<u16>((first_of_each_column & ((1 << size()) - 1)) << place(rank).row);
  }
  [[nodiscard]] constexpr u16 same_column(int rank) const {
    return static_cast<u16>(((1 << m) - 1) << (rank & ~(m - 1)));
  }
};

/// The clusters of one shape. A fallback cluster is smaller than an item, and does one of its parts in each iteration.
struct ClusterSet {
  ClusterShape shape;
  ClusterShape parts;  // of an item
  int clusters = 0;
  // The fixed shares: see `Schedule::assign_shares`.
  int first = 0;
  int stride = 0;
  int gap = 0;
  int gap_shift = 0;

  [[nodiscard]] constexpr int part(int iteration) const { return iteration & (parts.size() - 1); }

  [[nodiscard]] constexpr int fixed_item(int cluster, int iteration) const {
    const int round = iteration >> parts.size() / 2;
    return first + cluster + round * stride + (round >> gap_shift) * gap;
  }

  /// The block's tile within its item.
  [[nodiscard]] constexpr core::Coord place(int rank, int iteration) const {
    const core::Coord of_part = parts.place(part(iteration));
    const core::Coord within = shape.place(rank);
    return {of_part.row * shape.m + within.row, of_part.column * shape.n + within.column};
  }
};

/// An item lies at `coord` among the items that cover rows `begin` to `end` of one matrix.
struct Item {
  int outer;
  int inner;
  int matrix;
  int begin;
  int end;
  core::Coord coord;
};

/// Items are visited in bands, whatever the mix of shapes, so that those in flight share their operands in L2.
struct Schedule {
  ClusterSet preferred;
  ClusterSet fallback;    // no clusters unless shapes are mixed
  int items = 0;          // in a grouped call the offsets decide, and this is only a limit
  int rows = 0;           // M
  int band_rows = 1;      // in items
  core::Divisor columns;  // likewise
  core::Divisor items_per_matrix;
  core::Divisor inner_batch;
  core::RasterOrder order;

  /// While a fallback cluster does one item, a preferred one does several. Each such period starts with the preferred
  /// clusters' items, so that a slow cluster never holds up the end.
  constexpr void assign_shares() {
    fallback.parts = {preferred.shape.m / fallback.shape.m, preferred.shape.n / fallback.shape.n};
    const int rounds = fallback.parts.size();
    preferred.stride = preferred.clusters;
    preferred.gap = fallback.clusters;
    preferred.gap_shift = rounds / 2;
    fallback.first = rounds * preferred.clusters;
    fallback.stride = fallback.first + fallback.clusters;
  }

  [[nodiscard]] constexpr bool is_fallback(int cluster_size) const { return cluster_size != preferred.shape.size(); }
  [[nodiscard]] constexpr const ClusterSet& cluster_set(int cluster_size) const {
    return is_fallback(cluster_size) ? fallback : preferred;
  }

  [[nodiscard]] constexpr Item dense_item(int index) const {
    const int matrix = items_per_matrix.quotient(index);
    const int inner = inner_batch.remainder(matrix);
    return {inner_batch.quotient(matrix), inner, inner, 0, rows, order[items_per_matrix.remainder(index)]};
  }

  /// The place of a group's `index`-th item, where the group has `item_rows` rows of items.
  [[nodiscard]] constexpr core::Coord group_coord(int index, int item_rows) const {
    const int first_row = columns.quotient(index) / band_rows * band_rows;
    const int height = lesser(band_rows, item_rows - first_row);
    const int within = index - first_row * columns.value();
    return {first_row + within % height, within / height};
  }

  /// `place` is the tile's in the item, and `extent` its rows and columns.
  [[nodiscard]] constexpr Tile tile(const Item& item, core::Coord place, core::Coord extent, int k_blocks) const {
    const int row = item.begin + (item.coord.row * preferred.shape.m + place.row) * extent.row;
    return {.outer = item.outer,
            .inner = item.inner,
            .matrix = item.matrix,
            .row = row,
            .row_end = lesser(item.end, row + extent.row),
            .column = (item.coord.column * preferred.shape.n + place.column) * extent.column,
            .k_blocks = k_blocks,
            .zero_fill = 0};
  }
};

}  // namespace samebits::ops::gemm
