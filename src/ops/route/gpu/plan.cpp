#include <bit>

#include "ops/route/gpu/config.h"
#include "ops/route/problem.h"

namespace samebits::ops::route {

void gpu::plan(const Problem& problem, Plan& plan) {
  const auto held = static_cast<u8>(std::bit_ceil<u32>(ceil_div(problem.experts, strands)));
  const Config config = {problem.logits.dtype, held, problem.sigmoid};
  plan.list(config);
  if (problem.tokens == 0) return;
  plan.launch(config, {.blocks = plan.blocks(ceil_div<i64>(problem.tokens, warps)), .threads = warps * strands},
              problem);
}

void gpu::plan(const BackwardProblem& problem, Plan& plan) {
  const BackwardConfig config = {problem.forward.logits.dtype, problem.out.dtype};
  plan.list(config);
  const int blocks = plan.blocks(ceil_div<i64>(problem.forward.tokens, warps));
  if (blocks > 0) plan.launch(config, {.blocks = blocks, .threads = warps * strands}, problem);
}

void list_representatives(Plan& plan) {
  plan.list(BackwardConfig{DType::f32, DType::bf16});
  plan.list(Config{DType::f32, 32, false});
  plan.list(Config{DType::bf16, 8, true});
}

}  // namespace samebits::ops::route
