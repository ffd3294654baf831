// Activation functions. Kernels include this file too, so it includes nothing.
#pragma once

namespace samebits {

enum class ActivationKind : unsigned char {
  none,
  relu,
  gelu,       ///< x · Φ(x)
  gelu_tanh,  ///< its approximation with tanh
  silu,       ///< x · sigmoid(slope · x)
  sigmoid,    ///< of slope · x
  softcap,    ///< limit · tanh(x / limit)
  // The gated kinds multiply the function of a gate by an up value, and so halve the width.
  swiglu,
  geglu,
  geglu_tanh,
};

constexpr bool is_gated(ActivationKind kind) { return kind >= ActivationKind::swiglu; }

/// A kind, and what gpt-oss adds to it: {swiglu, 1.702, 7, 1, true}.
struct Activation {
  ActivationKind kind = ActivationKind::none;
  float slope = 1;      ///< for `silu`, `sigmoid` and `swiglu`
  float limit = 0;      ///< `softcap` needs one. A gate is at most this, and an up value within ± this; 0 means none
  float up_offset = 0;  ///< gated kinds: added to the up value, after the limit
  bool interleaved = false;  ///< gated kinds: gates and up values alternate. Otherwise the first half are the gates.
};

}  // namespace samebits
