// What the calls of all row operators share.
#pragma once

#include <tuple>

#include "ops/rows/problem.h"

namespace samebits::ops::rows {

/// `Describe` checks the arguments. It refers to their views, so it gets this object's own copies.
template <class Describe, class... Given>
class RowOperation final : public Operation {
 public:
  explicit RowOperation(const TensorView& x, const Given&... given)
      : Operation(x.device), given_(x, given...), checked_(std::make_from_tuple<Describe>(given_)) {}

  void list_memory(check::Footprint& memory) const override { checked_.arguments.list_memory(memory); }

  void plan(Plan& plan) const override {
    if (!plan.on_cpu()) return gpu::plan(checked_.params, plan);
    if (checked_.params.batch.length > 0) run_cpu(checked_.params);
  }

 private:
  std::tuple<TensorView, Given...> given_;
  Describe checked_;
};

template <class Describe, class... Given>
Call row_call(std::string_view name, const TensorView& x, const Given&... given) {
  return make_call<RowOperation<Describe, Given...>>(name, x, given...);
}

/// `arguments` points into `params`, so this stays where it was made.
template <class Params>
struct Checked {
  Params params;
  Arguments arguments;

  explicit Checked(const check::Named& x) : arguments(x, params.x) {}
  Checked(const Checked&) = delete;
  Checked& operator=(const Checked&) = delete;
};

inline check::Named rows_of(const char* name, const TensorView& x, i64 longest = max_length) {
  check_rows({name, x}, longest);
  return {name, x};
}

void check_temperature(const PerRow<float>& temperature);
void check_norm(float eps, float weight_offset, bool has_weight);

}  // namespace samebits::ops::rows
