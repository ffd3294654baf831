// The public functions: check everything, then hand the problem to a back end.
#include "common/block_shapes.h"
#include "ops/quantize/problem.h"

namespace samebits {
namespace ops::quantize {
namespace {

/// A given scale may be its own output, which then needs no write.
bool is_given(const void* output, const QuantizeOptions& options) {
  const auto* given = std::get_if<TensorView>(&options.scale);
  return given != nullptr && given->data == output && output != nullptr;
}

class Quantize final : public Operation {
 public:
  Quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
           const QuantizeOptions& options)
      : Operation(x.device), x_(x), data_(data), scale_(scale), options_(options) {
    describe(x, data, options);
    check_scales(x, scale, options);
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads({"x", x_});
    list_outputs(memory, {"data", data_}, {"scale", scale_}, options_);
  }

  void plan(Plan& plan) const override { plan_quantize(x_, data_, scale_, options_, plan); }

 private:
  TensorView x_;
  MutableTensorView data_;
  MutableTensorView scale_;
  QuantizeOptions options_;
};

class Dequantize final : public Operation {
 public:
  Dequantize(const Operand& x, const MutableTensorView& out) : Operation(x.data.device), x_(x), out_(out) {
    describe(x, out);
  }

  void list_memory(check::Footprint& memory) const override {
    memory.reads("x", "x.scale", x_);
    memory.writes({"out", out_});
  }

  void plan(Plan& plan) const override { plan_dequantize(x_, out_, plan); }

 private:
  Operand x_;
  MutableTensorView out_;
};

/// For the queries that take no scales, since those change neither the kernels nor the workspace.
Call without_scales(const TensorView& x, const MutableTensorView& data, QuantizeOptions options) {
  const QuantizeOutput spec = quantize_output(x, options);
  if (spec.global_scale) options.global_scale = {nullptr, DType::f32, {}, x.device};
  return quantize_call(x, data, {nullptr, spec.scale.dtype, spec.scale.shape, x.device}, options);
}

}  // namespace

void list_outputs(check::Footprint& memory, const check::Named& data, const check::Named& scale,
                  const QuantizeOptions& options) {
  if (const auto* given = std::get_if<TensorView>(&options.scale)) memory.reads({"the given scale", *given});
  memory.writes(data);
  if (is_block_scaled(options.format) || !is_given(scale.data, options)) memory.writes(scale);
  const std::optional<MutableTensorView>& global = options.global_scale;
  if (global && !is_given(global->data, options)) memory.writes({"global_scale", *global});
}

void plan_quantize(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
                   const QuantizeOptions& options, Plan& plan) {
  Problem problem = describe(x, data, options);
  void* whole_scale = options.global_scale ? options.global_scale->data : scale.data;
  const bool writes_it = !is_given(whole_scale, options);
  if (writes_it) problem.scale_out = static_cast<float*>(whole_scale);
  if (!is_block_scaled(options.format)) return plan.on_cpu() ? run_cpu(problem) : gpu::plan_conversion(problem, plan);

  if (options.global_scale && writes_it) {
    plan.on_cpu() ? write_global_scale_cpu(problem) : gpu::plan_global_scale(problem, plan);
  }
  const BlockProblem blocks = pair_up(x, {data, scale, options.format, options.axis, options.global_scale});
  plan.on_cpu() ? quantize_cpu(blocks) : gpu::plan_quantize(blocks, plan);
}

void plan_dequantize(const Operand& x, const MutableTensorView& out, Plan& plan) {
  if (!is_block_scaled(x.format)) {
    const Problem problem = describe(x, out);
    return plan.on_cpu() ? run_cpu(problem) : gpu::plan_conversion(problem, plan);
  }
  const BlockProblem blocks = pair_up(out, x);
  plan.on_cpu() ? dequantize_cpu(blocks) : gpu::plan_dequantize(blocks, plan);
}

}  // namespace ops::quantize

Call quantize_call(const TensorView& x, const MutableTensorView& data, const MutableTensorView& scale,
                   const QuantizeOptions& options) {
  return ops::make_call<ops::quantize::Quantize>("quantize", x, data, scale, options);
}

QuantizeOutput quantize_output(const TensorView& x, const QuantizeOptions& options) {
  ops::quantize::check_input(x, options);
  const Format format = options.format;
  const DType scale = scale_type(format) == DType::e8m0 ? DType::uint8 : scale_type(format);
  QuantizeOutput output = {
      .data = {data_shape(format, x.shape, options.axis), is_fp4(format) ? DType::uint8 : DType::e4m3},
      .scale = {scale_shape(format, x.shape, options.axis), scale}};
  if (format == Format::nvfp4) output.global_scale = OutputSpec{Dims(), DType::f32};
  return output;
}

std::size_t quantize_workspace_bytes(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  return ops::quantize::without_scales(x, data, options).workspace_bytes();
}

std::vector<Kernel> quantize_kernels(const TensorView& x, const MutableTensorView& data,
                                     const QuantizeOptions& options) {
  return ops::quantize::without_scales(x, data, options).kernels();
}

Call dequantize_call(const Operand& x, const MutableTensorView& out) {
  return ops::make_call<ops::quantize::Dequantize>("dequantize", x, out);
}

OutputSpec dequantize_output(const Operand& x) {
  ops::quantize::check_input(x);
  return {values_shape(x), DType::f32};
}

}  // namespace samebits
