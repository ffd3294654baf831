// The backward passes on the host, one row at a time in FP32.
#include "ops/rows/cpu/chains.h"
#include "ops/rows/derivatives.h"
#include "ops/rows/problem.h"

namespace samebits::ops::rows {
namespace {

Values computed(int length, const auto& value) {
  Values values(length);
  compute(values, value);
  return values;
}

/// `weight` includes its offset. `sums` are those of the row's chain, or none.
void differentiate_norm(const NormBackwardParams& params, const Row& row, const Values& weight, Values& sums) {
  const int length = params.batch.length;
  const Values x = read(params.x, row, length);
  const Values grad = read(params.grad, row, length);
  const Values gate = params.gate.present ? read(params.gate, row, length) : Values();
  const Values passed =
      computed(length, [&](std::size_t i) { return gate.empty() ? grad[i] : grad[i] * NormGate(gate[i]).value; });
  const NormSums row_sums = {tree_sum(computed(length, [&](std::size_t i) { return x[i] * x[i]; })),
                             tree_sum(computed(length, [&](std::size_t i) { return passed[i] * x[i] * weight[i]; }))};
  const NormGradient gradient(row_sums, params.inverse_length, params.eps);

  Values out = computed(length, [&](std::size_t i) { return gradient.of_x(x[i], passed[i], weight[i]); });
  if (params.grad_residual.present) {
    const Values residual = read(params.grad_residual, row, length);
    for (int i = 0; i < length; ++i) out[i] += residual[i];
  }
  write(params.out, row, out);
  if (params.grad_gate.present) {
    compute(out,
            [&](std::size_t i) { return gradient.of_gate(x[i], grad[i] * NormGate(gate[i]).derivative, weight[i]); });
    write(params.grad_gate, row, out);
  }
  compute(sums, [&](std::size_t i) { return gradient.add_to_weight(sums[i], x[i], passed[i]); });
}

template <ActivationKind Kind>
void differentiate_piece(const ActivationBackwardParams& params, const Row& row, int first, int count) {
  const Activation function = params.function;
  const int step = function.interleaved ? 2 : 1;
  const Values grad = read(params.grad, row, count, first);
  Values x = read(params.x, row, count, first * step, step);
  if constexpr (is_gated(Kind)) {
    const int first_up = first * step + (step == 2 ? 1 : params.batch.length);
    Values up = read(params.x, row, count, first_up, step);
    compute(x, [&, function](std::size_t i) {
      const GatedGradients gradients = activation_gradient<Kind>(function, grad[i], x[i], up[i]);
      up[i] = gradients.up;
      return gradients.gate;
    });
    write(params.out, row, up, first_up, step);
  } else {
    compute(x, [&, function](std::size_t i) { return activation_gradient<Kind>(function, grad[i], x[i]); });
  }
  write(params.out, row, x, first * step, step);
}

}  // namespace

void run_cpu(const NormBackwardParams& params) {
  const int length = params.batch.length;
  Values weight = params.weight.present ? read(params.weight, {}, length) : Values(length, 1);
  for (float& value : weight) value += params.weight_offset;
  const auto add = [&](int row, Values& sums) { differentiate_norm(params, params.batch[row], weight, sums); };
  const int summed = params.grad_weight.present ? length : 0;
  write(params.grad_weight, {}, sum_in_chains(params.batch.rows, params.teams.in_block, summed, add));
}

void run_cpu(const ActivationBackwardParams& params) {
  for_each_piece(params.batch, [&](const Row& row, int first, int count) {
    with_kind(params.function.kind, [&](auto kind) { differentiate_piece<kind()>(params, row, first, count); });
  });
}

void run_cpu(const SoftmaxBackwardParams& params) {
  const int length = params.batch.length;
  for_each_row(params.batch, [&](const Row& row) {
    Values x = read(params.x, row, length);
    const Softmax softmax = softmax_of(x, value_of(params.temperature, row));
    const float sum = sum_of_weights(x, softmax);
    if (params.form == SoftmaxForm::picked_log) {
      const float grad = read(params.grad, row, 1)[0];
      const i64 index = params.index.index_or(row, 0);
      const SoftmaxGradient gradient({softmax}, sum, picked_total(grad, index, length));
      compute(x, [&, gradient](i64 i) { return gradient.log(x[i], i == index ? grad : 0); });
    } else if (const Values grad = read(params.grad, row, length); params.form == SoftmaxForm::log) {
      const SoftmaxGradient gradient({softmax}, sum, tree_sum(grad));
      compute(x, [&, gradient](std::size_t i) { return gradient.log(x[i], grad[i]); });
    } else {
      const auto term = [&, softmax](std::size_t i) { return unless_zero(grad[i], softmax.weight(x[i])); };
      const SoftmaxGradient gradient({softmax}, sum, tree_sum(computed(length, term)));
      compute(x, [&, gradient](std::size_t i) { return gradient.plain(x[i], grad[i]); });
    }
    write(params.out, row, x);
  });
}

}  // namespace samebits::ops::rows
