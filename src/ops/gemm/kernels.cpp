// The GEMM's part of the representative set.
#include "ops/kernels.h"

#include "ops/gemm/plan.h"

namespace samebits::ops::gemm {

void add_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  const Blocks tiles = blocks({bf16, bf16, bf16});
  for (const Block block : tiles.span()) {
    kernels.push_back(kernel_of(with_block({bf16, bf16, bf16}, block)));
    kernels.push_back(kernel_of(with_block({e4m3, e4m3, bf16}, block)));
  }
  // The other options, on the tile that has the fewest registers to spare.
  using enum ActivationKind;
  constexpr Config others[] = {
      {.a = f16, .b = f16, .out = f16, .b_transposed = true, .activation = geglu},
      {.a = bf16, .b = bf16, .out = f32, .aligned = false, .has_residual = true},
      {.a = e4m3, .b = e4m3, .out = bf16, .block_scales = true},
      {.a = e4m3, .b = e5m2, .out = f32, .block_scales = true, .row_scales = true, .activation = swiglu},
      {.a = e5m2, .b = e5m2, .out = f16, .activation = gelu_tanh, .has_residual = true, .residual = bf16},
  };
  for (const Config& config : others) kernels.push_back(kernel_of(with_block(config, tiles.all[0])));
}

}  // namespace samebits::ops::gemm
