// The public functions: check everything, then hand the problem to a back end.
#include <limits>

#include "ops/embedding/problem.h"
#include "ops/rows/operation.h"
#include "samebits/embedding.h"
#include "samebits/text.h"

namespace samebits {
namespace ops::embedding {
namespace {

using enum Error::Kind;

void check_table(const check::Named& table, Device device) {
  check::tensor(table, check::floats, device);
  if (table.shape->rank() != 2) fail(value, table.name, " has shape ", *table.shape, "; it must be [V, D]");
  rows::check_rows(table);
  check::dense_rows(table);
}

Dims shape_of_rows(const TensorView& ids, const check::Named& table) {
  check::tensor({"ids", ids}, check::indices, ids.device);
  check_table(table, ids.device);
  Dims shape = ids.shape;
  shape.push_back((*table.shape)[1]);
  return shape;
}

/// Both passes have ids, a row for each, and a table. They differ in which they write.
template <bool Backward>
class Embedding final : public Operation {
 public:
  Embedding(const TensorView& ids, const TensorView& rows, const TensorView& table, std::optional<i64> padding_idx)
      : Operation(ids.device), ids_(ids), rows_(rows), table_(table) {
    const Dims shape = shape_of_rows(ids, named_table());
    check::tensor(named_rows(), check::floats, ids.device);
    check::shape(named_rows(), shape);
    rows::Arguments arguments(rows::rows_of(named_rows().name, rows_), problem_.rows);
    arguments.reads({"ids", ids_}, problem_.ids, rows::Arguments::Has::one, check::indices);
    problem_.batch = arguments.batch(shape[-1]);
    if (ids.elements() * greater<i64>(ceil_div<i64>(shape[-1], least_span), 1) + table.shape[0] >
        std::numeric_limits<int>::max()) {
      fail(value, named_rows().name, " has shape ", shape, "; tokens × ⌈D / ", least_span, "⌉ + V must be under 2^31");
    }

    const i64 size = size_of(table.dtype);
    const i64 stride = table.shape[0] > 1 ? table.strides[0] * size : 0;
    problem_.table = {const_cast<void*>(table.data), {stride}, table.dtype, true};
    problem_.table_rows = static_cast<int>(table.shape[0]);
    problem_.batch.aligned =
        problem_.batch.aligned && (reinterpret_cast<i64>(table.data) | stride | shape[-1] * size) % 16 == 0;
    if (padding_idx) problem_.padding = static_cast<int>(padding_row(*padding_idx, table.shape[0]));
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"ids", ids_});
    memory.reads(Backward ? named_rows() : named_table());
    memory.writes(Backward ? named_table() : named_rows());
  }

  void plan(Plan& plan) const override {
    if (plan.on_cpu()) return Backward ? sum_on_cpu(problem_) : look_up_on_cpu(problem_);
    Backward ? plan_sum(problem_, plan) : plan_look_up(problem_, plan);
  }

 private:
  [[nodiscard]] check::Named named_rows() const { return {Backward ? "grad" : "out", rows_}; }
  [[nodiscard]] check::Named named_table() const { return {Backward ? "out" : "weight", table_}; }

  TensorView ids_;
  TensorView rows_;
  TensorView table_;
  Problem problem_;
};

}  // namespace
}  // namespace ops::embedding

Call embedding_call(const TensorView& ids, const TensorView& weight, const MutableTensorView& out) {
  return ops::make_call<ops::embedding::Embedding<false>>("embedding", ids, out, weight, std::nullopt);
}

OutputSpec embedding_output(const TensorView& ids, const TensorView& weight) {
  return {ops::embedding::shape_of_rows(ids, {"weight", weight}), weight.dtype};
}

std::int64_t padding_row(std::int64_t padding_idx, std::int64_t rows) {
  if (padding_idx < -rows || padding_idx >= rows) {
    fail(Error::Kind::value, "padding_idx is ", padding_idx, "; it must be from ", -rows, " to ", rows - 1);
  }
  return padding_idx < 0 ? padding_idx + rows : padding_idx;
}

Call embedding_backward_call(const TensorView& grad, const TensorView& ids, const MutableTensorView& out,
                             std::optional<std::int64_t> padding_idx) {
  return ops::make_call<ops::embedding::Embedding<true>>("embedding_backward", ids, grad, out, padding_idx);
}

}  // namespace samebits
