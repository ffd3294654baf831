// The representative set: what `samebits precompile --arch` builds, and the machine-code tests read.
#include "samebits/kernels.h"

#include <algorithm>
#include <vector>

#include "common/fail.h"
#include "ops/attention/plan.h"
#include "ops/gemm/plan.h"
#include "ops/repack/repack.h"
#include "samebits/quantize.h"

namespace samebits {
namespace {

using enum DType;

void add_gemms(std::vector<Kernel>& kernels) {
  namespace gemm = ops::gemm;
  const gemm::Blocks blocks = gemm::blocks({bf16, bf16, bf16});
  for (const gemm::Block block : blocks.span()) {
    kernels.push_back(kernel_of(gemm::with_block({bf16, bf16, bf16}, block)));
    kernels.push_back(kernel_of(gemm::with_block({e4m3, e4m3, bf16}, block)));
  }
  // The other options, on the tile that has the fewest registers to spare.
  using enum ActivationKind;
  constexpr gemm::Config others[] = {
      {.a = f16, .b = f16, .out = f16, .b_transposed = true, .activation = geglu},
      {.a = bf16, .b = bf16, .out = f32, .aligned = false, .has_residual = true},
      {.a = e4m3, .b = e4m3, .out = bf16, .block_scales = true},
      {.a = e4m3, .b = e5m2, .out = f32, .block_scales = true, .row_scales = true, .activation = swiglu},
      {.a = e5m2, .b = e5m2, .out = f16, .activation = gelu_tanh, .has_residual = true, .residual = bf16},
  };
  for (const gemm::Config& config : others) kernels.push_back(kernel_of(gemm::with_block(config, blocks.all[0])));
}

void add_attentions(std::vector<Kernel>& kernels) {
  namespace attention = ops::attention;
  constexpr attention::Config configs[] = {
      // q, k, v, out, lse, softcap, head_scales, paged, consumers, qk_dim, v_dim
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 64, 64},
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 256, 256},
      {bf16, bf16, bf16, bf16, false, false, false, true, 2, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, true, 2, 256, 256},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 2, 64, 64},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 2, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 2, 256, 256},
      {e4m3, e4m3, e4m3, bf16, false, false, false, true, 2, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, true, 2, 256, 256},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 3, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, false, 3, 64, 64},
      {bf16, e4m3, e4m3, bf16, false, false, false, true, 2, 128, 128},
      {f16, f16, f16, f32, true, true, false, false, 2, 192, 128},
      {e5m2, e4m3, e5m2, e4m3, true, false, true, false, 2, 96, 128},
  };
  for (const attention::Config& config : configs) kernels.push_back(kernel_of(config));
  kernels.push_back(kernel_of(attention::TransposeConfig{128}));
  kernels.push_back(kernel_of(attention::QueueConfig{}));
  kernels.push_back(kernel_of(attention::CombineConfig{bf16, false, 128}));
  kernels.push_back(kernel_of(attention::CombineConfig{e4m3, true, 256}));
}

void add_copies(std::vector<Kernel>& kernels) {
  const auto view = [](DType type) { return MutableTensorView(nullptr, type, {1}); };
  std::ranges::copy(quantize_kernels(view(bf16), view(e4m3)), std::back_inserter(kernels));
  std::ranges::copy(quantize_kernels(view(f32), view(e5m2)), std::back_inserter(kernels));
  std::ranges::copy(dequantize_kernels({view(e4m3), view(f32), Format::fp8_tensor}, view(f32)),
                    std::back_inserter(kernels));
  const auto add_blocks = [&](Format format, DType values, DType element) {
    const MutableTensorView x(nullptr, values, {2, 2});
    const QuantizeOutput spec = quantize_output(x, {.format = format});
    const MutableTensorView data(nullptr, element, spec.data.shape);
    Operand operand(data, {nullptr, spec.scale.dtype, spec.scale.shape}, format);
    if (spec.global_scale) operand.global_scale = view(f32);
    std::ranges::copy(quantize_kernels(x, data, {.format = format}), std::back_inserter(kernels));
    std::ranges::copy(dequantize_kernels(operand, x), std::back_inserter(kernels));
  };
  add_blocks(Format::fp8_row, f32, e4m3);
  add_blocks(Format::fp8_1x128, f16, e5m2);
  add_blocks(Format::fp8_128x128, bf16, e4m3);
  add_blocks(Format::mxfp8, bf16, e4m3);
  add_blocks(Format::mxfp4, bf16, e2m1x2);
  add_blocks(Format::nvfp4, f16, e2m1x2);
  for (const DType type : {bf16, e4m3}) {
    ops::repack::list_kernels({.dtype = type, .shape = {1, 1, 2, 3}, .stride = {0, 0, 3, 1}}, kernels);
  }
}

}  // namespace

std::vector<Kernel> representative_kernels(std::string_view arch) {
  if (arch != "sm_90a") fail(Error::Kind::value, "arch is \"", arch, "\", but there are kernels only for \"sm_90a\"");
  std::vector<Kernel> kernels;
  add_gemms(kernels);
  add_attentions(kernels);
  add_copies(kernels);
  return kernels;
}

}  // namespace samebits
