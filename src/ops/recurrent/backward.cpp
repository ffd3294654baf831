#include "ops/recurrent/backward.h"

#include "cpu/formats.h"
#include "cpu/threads.h"
#include "samebits/text.h"

namespace samebits::ops::recurrent {
namespace {

void add_on_cpu(const Totals& totals, int vector) {
  const Destination& to = totals.to[vector];
  for (int i = 0; i < totals.length; ++i) {
    cpu::allow_interrupt();
    float total = 0;
    for (int strand = 0; strand < totals.strands; ++strand) {
      float sum = 0;
      for (i64 tile = strand; tile < totals.tiles; tile += totals.strands) sum += totals.of(tile, vector)[i];
      total += sum;
    }
    cpu::store(to.data, to.dtype, i * to.stride, total);
  }
}

}  // namespace

SequenceOptions read_only(SequenceOptions options) {
  if (options.snapshots || options.snapshot_slots) {
    fail(Error::Kind::value, options.snapshots ? "snapshots" : "snapshot_slots",
         " is given; a backward pass writes no state");
  }
  options.update_state = false;
  return options;
}

Destination destination(const char* name, const std::optional<MutableTensorView>& gradient, const char* vector_name,
                        const std::optional<TensorView>& vector) {
  if (gradient.has_value() != vector.has_value()) {
    fail(Error::Kind::value, gradient ? name : vector_name, " is given alone; ", vector_name, " and ", name,
         " must come together");
  }
  if (!gradient || !vector) return {};
  check::tensor({name, *gradient}, check::floats, vector->device);
  check::shape({name, *gradient}, vector->shape);
  return {gradient->data, gradient->strides[0], gradient->dtype};
}

void add_partials(const Totals& totals, runtime::Plan& plan) {
  if (plan.on_cpu()) {
    return cpu::parallel_for(totals.vectors, [&](i64 vector) { add_on_cpu(totals, static_cast<int>(vector)); });
  }
  plan.list(TotalsConfig{});
  if (totals.columns() == 0) return;
  const i64 blocks = ceil_div<i64>(totals.columns(), TotalsConfig::threads / totals.strands);
  plan.launch(TotalsConfig{}, {.blocks = plan.blocks(blocks), .threads = TotalsConfig::threads}, totals);
}

}  // namespace samebits::ops::recurrent
