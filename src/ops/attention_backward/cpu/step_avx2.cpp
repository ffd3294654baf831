#define SAMEBITS_AVX2_BUILD
#include "ops/attention_backward/cpu/step.h"

namespace samebits::ops::attention_backward {

void step_avx2(const StepRules& rules, const Tile& tile, Range visible, ResidentRow& row) {
  step(rules, tile, visible, row);
}

}  // namespace samebits::ops::attention_backward
