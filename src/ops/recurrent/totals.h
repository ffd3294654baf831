// The last step of a weight's gradient: adds up the partial sums of tiles of tokens, in an order that only the number
// of tiles decides.
#pragma once

#include "common/base.h"

namespace samebits::ops::recurrent {

/// An optional vector that receives totals.
struct Destination {
  void* data = nullptr;
  i64 stride = 0;  // in elements
  DType dtype = DType::f32;
};

/// Strand s adds tiles s, s + `strands` and so on from +0, and then the strands are added in their order.
struct Totals {
  static constexpr int max_vectors = 5;

  float* partials = nullptr;  // [tiles, vectors, length]
  i64 tiles = 0;
  int vectors = 0;
  int length = 0;
  int strands = 1;  // divides `TotalsConfig::threads`
  Destination to[max_vectors] = {};

  [[nodiscard]] constexpr i64 columns() const { return i64{vectors} * length; }
  [[nodiscard]] constexpr float* of(i64 tile, int vector) const {
    return partials + (tile * vectors + vector) * length;
  }
};

struct TotalsConfig {
  SB_KERNEL(recurrent::add_partials, "ops/recurrent/totals.cuh");

  static constexpr int threads = 256;
};

}  // namespace samebits::ops::recurrent
