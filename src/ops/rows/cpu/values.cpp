#include "ops/rows/cpu/values.h"

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "ops/quantize/cpu/types.h"

namespace samebits::ops::rows {
namespace {

float largest_of(std::span<const float> x) {
  float largest = -infinity();
  for (const float value : x) {
    if (value > largest || value != value) largest = value;
  }
  return largest;
}

}  // namespace

Values read(const Tensor& tensor, const Row& row, int length, int first, int step) {
  Values values(length);
  const void* data = tensor.at(row);
  quantize::with_values_type(tensor.dtype, [&](auto type) {
    for (i64 i = 0; i < length; ++i) values[i] = cpu::load(data, type, first + i * step);
  });
  return values;
}

void write(const Tensor& tensor, const Row& row, const Values& values, int first, int step) {
  void* data = tensor.at(row);
  quantize::with_values_type(tensor.dtype, [&](auto type) {
    for (i64 i = 0; i < std::ssize(values); ++i) cpu::store(data, type, first + i * step, values[i]);
  });
}

void for_each_row(const Batch& batch, const std::function<void(const Row&)>& work) {
  const i64 group = ceil_div(8192, batch.length);
  cpu::parallel_for(ceil_div<i64>(batch.rows, group), [&](i64 task) {
    const i64 end = lesser<i64>((task + 1) * group, batch.rows);
    for (i64 row = task * group; row < end; ++row) work(batch[static_cast<int>(row)]);
  });
}

void for_each_piece(const Batch& batch, const std::function<void(const Row&, int first, int count)>& work) {
  constexpr int piece = 1 << 14;
  for_each_row(batch, [&](const Row& row) {
    for (int first = 0; first < batch.length; first += piece) {
      if (first > 0) cpu::allow_interrupt();
      work(row, first, lesser(piece, batch.length - first));
    }
  });
}

float tree_sum(Values terms) {
  for (std::size_t count = terms.size(); count > 1; count = (count + 1) / 2) {
    for (std::size_t i = 0; i < count / 2; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
    if (count % 2 != 0) terms[count / 2] = terms[count - 1];
  }
  return terms[0];
}

Softmax softmax_of(const Values& x, float temperature) { return Softmax(temperature).of_row(largest_of(x)); }

Values weights_of(std::span<const float> x, const Softmax& softmax) {
  Values weights(x.size());
  compute(weights, [&, softmax](std::size_t i) { return softmax.weight(x[i]); });
  return weights;
}

float sum_of_weights(std::span<const float> x, const Softmax& softmax) {
  Values shares;
  for (std::size_t first = 0; first < x.size(); first += softmax_span) {
    const auto span = x.subspan(first, lesser<std::size_t>(softmax_span, x.size() - first));
    const float largest = largest_of(span);
    shares.push_back(softmax.share_of({largest, tree_sum(weights_of(span, softmax.of_span(largest)))}));
  }
  return tree_sum(std::move(shares));
}

}  // namespace samebits::ops::rows
