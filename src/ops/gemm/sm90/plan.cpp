// The GEMM's part of the representative set.
#include "ops/kernels.h"

#include <algorithm>

#include "ops/gemm/sm100/plan.h"
#include "ops/gemm/sm100/variants.h"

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
  // The other options, on the tiles that have the fewest registers to spare: the tallest and the widest.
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
  for (const Config& config : others) {
    const Blocks tiles = blocks(config);
    const Block tallest = std::ranges::max(tiles.span(), {}, &Block::m);
    const Block widest = std::ranges::max(tiles.span(), {}, &Block::n);
    kernels.push_back(kernel_of(with_block(config, tallest)));
    if (!config.decoded() && widest.m != tallest.m) kernels.push_back(kernel_of(with_block(config, widest)));
  }
  kernels.push_back(kernel_of(ClearQueue{}));
}

void add_sm100_representatives(std::vector<Kernel>& kernels) {
  for (const sm100::Config& config : sm100::variants) kernels.push_back(kernel_of(config));
}

}  // namespace samebits::ops::gemm
