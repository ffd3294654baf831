#pragma once

#include <optional>

#include "samebits/tensor.h"

namespace samebits {

/// Where each of a recurrent operator's B sequences has its tokens and its state.
///
/// Index arrays are int32 or int64, on the operands' device. Whatever they hold, the call stays inside the tensors.
/// Offsets are clamped, and rows before the first or past the last give 0. A sequence whose slot is not in the pool is
/// padding: it gives 0, and touches no state. Nor does an empty one. Two sequences must not name the same slot.
struct SequenceOptions {
  std::optional<TensorView> offsets = std::nullopt;    ///< `[B + 1]`: where each sequence begins in packed tokens
  std::optional<TensorView> slots = std::nullopt;      ///< `[B]`: its place in `state`; b by default
  std::optional<TensorView> has_state = std::nullopt;  ///< `[B]`, boolean or integer: where 0, it starts from zeros
  /// `[B, steps, ...]`, in the state's type: receives the state after each token. A packed sequence's tokens past
  /// `steps` are not saved; a dense call needs `steps` ≥ T.
  std::optional<MutableTensorView> snapshots = std::nullopt;
  /// `[B, steps]`, in place of `snapshots`: the slots of `state` that receive those. One not in the pool is skipped.
  std::optional<TensorView> snapshot_slots = std::nullopt;
  bool update_state = true;  ///< whether a sequence's slot receives its last state
};

}  // namespace samebits
