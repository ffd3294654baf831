// The public functions: check everything, then hand the problem to a back end.
#include "ops/scan/problem.h"

namespace samebits {
namespace ops::scan {
namespace {

/// Whether `out` names the elements of `x`, in the same order.
bool is_in_place(const TensorView& x, const MutableTensorView& out) {
  bool same = x.data == out.data && size_of(x.dtype) == size_of(out.dtype);
  for (int axis = 0; axis < x.rank(); ++axis)
    same = same && (x.shape[axis] <= 1 || x.strides[axis] == out.strides[axis]);
  return same;
}

class Scan final : public Operation {
 public:
  Scan(const TensorView& x, const MutableTensorView& out, const ScanOptions& options)
      : Operation(x.device), x_(x), out_(out), options_(options), problem_(describe(x, out, options)) {}

  void list_memory(check::Footprint& memory) const override {
    if (!is_in_place(x_, out_)) memory.reads({"x", x_});
    if (const auto* init = std::get_if<TensorView>(&options_.init)) memory.reads({"init", *init});
    memory.reads("offsets", options_.offsets);
    memory.reads("keys", options_.keys);
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override {
    if (!plan.on_cpu()) return gpu::plan(problem_, plan);
    if (problem_.elements() > 0) run_cpu(problem_);
  }

 private:
  TensorView x_;
  MutableTensorView out_;
  ScanOptions options_;
  Problem problem_;
};

}  // namespace
}  // namespace ops::scan

Call scan_call(const TensorView& x, const MutableTensorView& out, const ScanOptions& options) {
  return ops::make_call<ops::scan::Scan>("scan", x, out, options);
}

OutputSpec scan_output(const TensorView& x, const ScanOptions& options) {
  ops::scan::check_input(x, options);
  return {x.shape, x.dtype == DType::boolean ? DType::i64 : x.dtype};
}

}  // namespace samebits
