#include "cpu/matrix.h"

#include <algorithm>

namespace samebits::cpu {

void multiply_add(const Panel& a, const Panel& b, int depth, float* sums, i64 stride) {
  const auto part = [](const Panel& whole, int first, int rows, int k) -> Panel {
    return {whole.data + first * whole.row_bytes + i64{k} * size_of(whole.dtype), whole.row_bytes, whole.dtype, rows};
  };
  for (int i = 0; i < a.rows; i += panel_rows) {
    for (int j = 0; j < b.rows; j += panel_rows) {
      const int rows = lesser(panel_rows, a.rows - i);
      const int columns = lesser(panel_rows, b.rows - j);
      float* corner = sums + i * stride + j;
      Accumulators held;
      for (int r = 0; r < rows; ++r)
        std::fill(std::copy_n(corner + r * stride, columns, held[r]), std::end(held[r]), 0);
      for (int k = 0; k < depth; k += panel_depth) {
        multiply_add(part(a, i, rows, k), part(b, j, panel_rows, k), lesser(panel_depth, depth - k), held);
      }
      for (int r = 0; r < rows; ++r) std::copy_n(held[r], columns, corner + r * stride);
    }
  }
}

}  // namespace samebits::cpu
