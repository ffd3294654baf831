// The public functions: check everything, then hand the problem to a back end.
#include <variant>

#include "common/blocks.h"
#include "ops/gemm/check.h"
#include "ops/gemm/common/plan.h"
#include "ops/quantize/problem.h"

namespace samebits {
namespace ops::gemm {
namespace {

constexpr Backends<Problem> backends = {"gemm", run_cpu, {&sm80::backend, &sm90::backend, &sm100::backend}};

/// Whether the GPU's kernel can write a quantized output itself.
bool fuses(const Arguments& call, const QuantizeOptions& how) {
  const bool has_tensor_scale = how.format == Format::fp8_tensor || how.format == Format::nvfp4;
  const bool measured = has_tensor_scale && std::holds_alternative<std::monostate>(how.scale);
  const bool dequantized = needs_dequantizing(call.a.data.dtype, call.a.format, call.b.data.dtype, call.b.format);
  return !measured && epilogue_quantizes(how.format, dequantized);
}

void plan_reduced(const Arguments& call, Plan& plan, PriorLaunches prior) {
  Problem problem = reduce(call);
  problem.prior = prior;
  plan_product(problem, plan);
}

/// The product goes to the workspace in FP32, and `quantize` reads it from there.
void plan_product_then_quantize(const Arguments& call, const QuantizeOptions& how, Plan& plan, PriorLaunches prior) {
  Dims shape = call.out.shape;
  shape[-1] *= packing(how.format);
  Dims padded = shape;
  padded[-1] = round_up<i64>(shape[-1], 4);  // so that rows are aligned to 16 bytes

  Arguments plain = call;
  plain.out = {plan.take<float>(TensorView(nullptr, DType::f32, padded).elements()), DType::f32, shape,
               contiguous_strides(padded), call.out.device};
  plain.options.quantize.reset();
  if (plain.groups) plain.groups->zero_rest = true;  // `quantize` reads every row
  plan_reduced(plain, plan, prior);
  quantize::plan_quantize(plain.out, call.out, call.options.out_scales.value_or(MutableTensorView()), how, plan);
}

class Product final : public Operation {
 public:
  Product(const Operand& a, const Operand& b, const auto& groups, const MutableTensorView& out,
          const GemmOptions& options)
      : Operation(a.data.device), call_{a, b, groups, out, options} {
    check_call(call_);
  }

  void list_memory(check::Footprint& memory) const override {
    const GemmOptions& options = call_.options;
    memory.reads("a", "a.scale", call_.a);
    memory.reads("b", "b.scale", call_.b);
    memory.reads("bias", options.bias);
    if (!adds_in_place(options.residual, call_.out)) memory.reads("residual", options.residual);
    if (call_.groups) memory.reads({"offsets", call_.groups->offsets});
    if (options.quantize && options.out_scales) {
      quantize::list_outputs(memory, {"out", call_.out}, {"out_scales", *options.out_scales}, *options.quantize);
    } else {
      memory.writes({"out", call_.out});
    }
    if (options.preactivation) memory.writes({"preactivation", *options.preactivation});
  }

  void plan(Plan& plan) const override { gemm::plan(call_, plan); }

 private:
  Arguments call_;
};

OutputSpec output(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped) {
  const OutputSpec result = result_of(a, b, options, grouped);
  return options.quantize ? quantized_result(result.shape, options).data : result;
}

OutputSpec out_scales(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped) {
  return quantized_result(result_of(a, b, options, grouped).shape, options).scale;
}

}  // namespace

void plan_product(const Problem& problem, Plan& plan) {
  if (!problem.empty() || plan.lists()) backends.plan(problem, plan);
}

void plan_side_by_side(std::span<const Problem> products, Plan& plan) {
  const auto runs_on = [&](runtime::Family family) { return !plan.on_cpu() && plan.arch().family == family; };
  if (runs_on(runtime::Family::sm80) && sm80::plan_merged(products, plan)) return;
  if (runs_on(runtime::Family::sm90) && sm90::plan_merged(products, plan)) return;
  for (const Problem& product : products) plan_product(product, plan);
}

void plan(const Arguments& call, Plan& plan, PriorLaunches prior) {
  const std::optional<QuantizeOptions>& how = call.options.quantize;
  // An empty output still has its scale written, which no epilogue would be there to do.
  const bool empty = call.out.elements() == 0 && !plan.lists();
  how && (plan.on_cpu() || !fuses(call, *how) || empty) ? plan_product_then_quantize(call, *how, plan, prior)
                                                        : plan_reduced(call, plan, prior);
}

void list_representatives(Plan& plan) { backends.list_representatives(plan); }

}  // namespace ops::gemm

Call gemm_call(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options) {
  return ops::make_call<ops::gemm::Product>("gemm", a, b, std::nullopt, out, options);
}

OutputSpec gemm_output(const Operand& a, const Operand& b, const GemmOptions& options) {
  return ops::gemm::output(a, b, options, false);
}

OutputSpec gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options) {
  return ops::gemm::out_scales(a, b, options, false);
}

Call grouped_gemm_call(const Operand& a, const Operand& b, const RowGroups& groups, const MutableTensorView& out,
                       const GemmOptions& options) {
  return ops::make_call<ops::gemm::Product>("grouped_gemm", a, b, groups, out, options);
}

OutputSpec grouped_gemm_output(const Operand& a, const Operand& b, const GemmOptions& options) {
  return ops::gemm::output(a, b, options, true);
}

OutputSpec grouped_gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options) {
  return ops::gemm::out_scales(a, b, options, true);
}

}  // namespace samebits
