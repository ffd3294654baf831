#include "ops/attention/cpu/step.h"

namespace samebits::ops::attention {

void step_portable(const StepRules& rules, const float* query, const KeyTile& tile, Range visible, Partial& partial) {
  step(rules, query, tile, visible, partial);
}

}  // namespace samebits::ops::attention
