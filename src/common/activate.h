// Activation functions in IEEE operations alone, so that the GPU and the CPU return the same bits.
#pragma once

#include "common/base.h"
#include "samebits/activation.h"

namespace samebits {

template <ActivationKind Kind>
constexpr float activate(const Activation& activation, float x) {
  return x < 0 ? 0 : x * activation.slope;
}

template <ActivationKind Kind>
constexpr float activate(const Activation& activation, float gate, float up) {
  return activate<Kind>(activation, gate) * up;
}

}  // namespace samebits
