#define SAMEBITS_AVX2_BUILD
#include "ops/gdn/cpu/step.h"

namespace samebits::ops::gdn {

void step_avx2(const Step& token, float* state, float* out) { step(token, state, out); }

}  // namespace samebits::ops::gdn
