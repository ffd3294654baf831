// Rasterization: the order in which persistent blocks take their work. No result depends on it.
#pragma once

#include "common/base.h"

namespace samebits::core {

/// Divides numbers under 2^31 by a constant, with a multiplication, as CUTLASS's FastDivmod does.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value) : value_(value) {
    while ((u64{1} << (shift_ - 31)) < static_cast<u64>(value)) ++shift_;
    multiplier_ = static_cast<u32>(ceil_div(u64{1} << shift_, static_cast<u64>(value)));
  }

  [[nodiscard]] constexpr int value() const { return value_; }
  [[nodiscard]] constexpr int quotient(int n) const {
    return static_cast<int>(u64{static_cast<u32>(n)} * multiplier_ >> shift_);
  }
  [[nodiscard]] constexpr int remainder(int n) const { return n - quotient(n) * value_; }

 private:
  int value_ = 1;
  u32 multiplier_ = 1U << 31;
  int shift_ = 31;
};

struct Coord {
  int row;
  int column;
};

/// A swizzled order that visits a grid in *bands* of rows, each column by column, so that concurrent blocks share data
/// in L2. Bands alternate in direction: each starts where the last ended, and the final one runs towards column 0.
class RasterOrder {
 public:
  constexpr RasterOrder() = default;
  /// The rows are shared out evenly, at most `max_band_rows` to a band.
  constexpr RasterOrder(int rows, int columns, int max_band_rows)
      : columns_(columns),
        band_rows_(static_cast<int>(ceil_div<i64>(rows, ceil_div<i64>(rows, max_band_rows)))),
        last_band_((rows - 1) / band_rows_.value()),
        last_band_rows_(rows - last_band_ * band_rows_.value()),
        band_cells_(band_rows_.value() * columns) {}

  [[nodiscard]] constexpr Coord operator[](int index) const {
    const int band = band_cells_.quotient(index);
    const int within = index - band * band_cells_.value();
    const Divisor rows = band == last_band_ ? last_band_rows_ : band_rows_;
    const int step = rows.quotient(within);
    const bool backward = ((last_band_ - band) & 1) == 0;
    return {band * band_rows_.value() + within - step * rows.value(), backward ? columns_ - 1 - step : step};
  }

 private:
  int columns_ = 0;
  Divisor band_rows_;
  int last_band_ = 0;
  Divisor last_band_rows_;
  Divisor band_cells_;
};

/// The item that `worker` takes in `round`. Rounds run in alternate directions, so that where the items' costs rise or
/// fall steadily, every worker's total comes out the same.
constexpr i64 serpentine_item(int round, int worker, int workers) {
  return i64{round} * workers + ((round & 1) == 0 ? worker : workers - 1 - worker);
}

}  // namespace samebits::core
