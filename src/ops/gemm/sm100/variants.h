// The variants of Blackwell's GEMM that stand for all: `representative_kernels` lists them, and the tests run them on
// an emulated chip. Each kind of product is there alone and paired. The tiles and the options are spread over them.
#pragma once

#include <array>

#include "ops/gemm/sm100/config.h"

namespace samebits::ops::gemm::sm100 {

inline constexpr std::array variants = [] {
  using enum DType;
  using enum Format;
  using enum ActivationKind;
  const auto of_size = [](u8 pair_size, u16 width, gemm::Config features) {
    features.block_m = block_m;
    features.block_n = width;
    return Config{.gemm = features, .pair_size = pair_size};
  };
  const auto alone = [&](u16 width, const gemm::Config& features) { return of_size(1, width, features); };
  const auto paired = [&](u16 width, const gemm::Config& features) { return of_size(2, width, features); };
  // clang-format off
  return std::array{
      // Sums that stay in TMEM.
      alone(64, {bf16, bf16, bf16}),
      paired(256, {bf16, bf16, bf16}),
      alone(256, {.a = f16, .b = f16, .out = f32, .b_transposed = true, .aligned = false, .activation = swiglu, .has_residual = true}),
      paired(128, {.a = f16, .b = f16, .out = f16, .b_transposed = true, .grouped = true}),
      // Sums that are promoted to registers.
      alone(256, {.a = e5m2, .b = e4m3, .out = f16, .row_scales = true}),
      paired(64, {.a = e4m3, .b = e4m3, .out = e4m3, .out_format = fp8_tensor, .activation = gelu}),
      alone(128, {e4m3, e4m3, bf16, fp8_1x128, fp8_1x128}),
      paired(256, {.a = e4m3, .b = e4m3, .out = e4m3, .a_blocks = fp8_1x128, .b_blocks = fp8_128x128, .out_format = fp8_1x128, .grouped = true, .activation = swiglu}),
      alone(256, {.a = e4m3, .b = e5m2, .out = e4m3, .a_blocks = fp8_1x128, .b_blocks = fp8_1x128, .out_format = fp8_1x128, .activation = swiglu}),
      // Scales that the tensor core applies.
      alone(128, {.a = e4m3, .b = e5m2, .out = e4m3, .a_blocks = mxfp8, .b_blocks = mxfp8, .out_format = mxfp8, .activation = geglu}),
      paired(128, {e4m3, e4m3, bf16, mxfp8, mxfp8}),
      alone(128, {.a = e2m1x2, .b = e2m1x2, .out = bf16, .a_blocks = mxfp4, .b_blocks = mxfp4, .grouped = true}),
      paired(128, {.a = e2m1x2, .b = e2m1x2, .out = bf16, .a_blocks = mxfp4, .b_blocks = mxfp4, .activation = swiglu}),
      alone(128, {.a = e2m1x2, .b = e2m1x2, .out = bf16, .a_blocks = nvfp4, .b_blocks = nvfp4, .has_residual = true, .residual = bf16}),
      paired(128, {e2m1x2, e2m1x2, e2m1x2, nvfp4, nvfp4, nvfp4}),
      // Dequantized operands.
      alone(128, {f16, e4m3, f16, plain, fp8_1x128}),
      paired(64, {.a = bf16, .b = e2m1x2, .out = bf16, .b_blocks = mxfp4, .grouped = true, .activation = swiglu}),
      alone(64, {e2m1x2, e4m3, f32, nvfp4, fp8_1x128}),
      paired(128, {e4m3, e2m1x2, bf16, mxfp8, mxfp4}),
  };
  // clang-format on
}();

}  // namespace samebits::ops::gemm::sm100
