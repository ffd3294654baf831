// The GEMM's part of the representative set.
#include "ops/kernels.h"

#include "ops/gemm/sm100_plan.h"

namespace samebits::ops::gemm {

void add_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  using enum Format;
  using enum ActivationKind;
  constexpr Config every_tile[] = {{bf16, bf16, bf16}, {e4m3, e4m3, bf16}, {bf16, e2m1x2, bf16, plain, mxfp4}};
  for (const Config& config : every_tile) {
    const Blocks tiles = blocks(config);
    for (const Block block : tiles.span()) kernels.push_back(kernel_of(with_block(config, block)));
  }
  // The other options, on the tile that has the fewest registers to spare.
  constexpr Config others[] = {
      {.a = f16, .b = f16, .out = f16, .b_transposed = true, .grouped = true, .queued = true, .activation = geglu},
      {.a = bf16, .b = bf16, .out = f32, .aligned = false, .queued = true, .has_residual = true},
      {.a = e4m3, .b = e4m3, .out = bf16, .a_blocks = fp8_1x128, .b_blocks = fp8_128x128},
      {.a = e4m3,
       .b = e5m2,
       .out = e4m3,
       .a_blocks = fp8_1x128,
       .b_blocks = fp8_1x128,
       .out_format = fp8_1x128,
       .grouped = true,
       .queued = true,
       .activation = swiglu},
      {.a = e5m2, .b = e5m2, .out = f16, .row_scales = true, .activation = gelu_tanh, .has_residual = true},
      {.a = f16, .b = e4m3, .out = f16, .b_blocks = fp8_1x128},
      {.a = e2m1x2, .b = e4m3, .out = e2m1x2, .a_blocks = nvfp4, .b_blocks = mxfp8, .out_format = nvfp4},
  };
  for (const Config& config : others) kernels.push_back(kernel_of(with_block(config, blocks(config).all[0])));
}

void add_sm100_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  using enum Format;
  using enum ActivationKind;
  // Each kind of product, alone or paired, on its widest tile. The other options are spread over them.
  constexpr sm100::Config all[] = {
      {{.a = bf16, .b = bf16, .out = bf16}, 2},
      {{.a = f16,
        .b = f16,
        .out = f32,
        .b_transposed = true,
        .aligned = false,
        .activation = swiglu,
        .has_residual = true},
       1},
      {{.a = e5m2, .b = e4m3, .out = f16, .row_scales = true}, 1},
      {{.a = e4m3,
        .b = e4m3,
        .out = e4m3,
        .a_blocks = fp8_1x128,
        .b_blocks = fp8_128x128,
        .out_format = fp8_1x128,
        .grouped = true,
        .activation = swiglu},
       2},
      {{.a = e4m3, .b = e4m3, .out = bf16, .a_blocks = mxfp8, .b_blocks = mxfp8}, 2},
      {{.a = e2m1x2, .b = e2m1x2, .out = bf16, .a_blocks = mxfp4, .b_blocks = mxfp4, .grouped = true}, 1},
      {{.a = e2m1x2, .b = e2m1x2, .out = e2m1x2, .a_blocks = nvfp4, .b_blocks = nvfp4, .out_format = nvfp4}, 2},
      {{.a = f16, .b = e4m3, .out = f16, .b_blocks = fp8_1x128}, 1},
      {{.a = e4m3, .b = e2m1x2, .out = bf16, .a_blocks = mxfp8, .b_blocks = mxfp4}, 2},
  };
  for (const auto& [features, pair_size] : all) {
    kernels.push_back(kernel_of(sm100::config_of(features, sm100::blocks(features, pair_size).all[0], pair_size)));
  }
}

}  // namespace samebits::ops::gemm
