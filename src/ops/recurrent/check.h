// The argument checks that the recurrent operators share.
#pragma once

#include <string_view>

#include "common/checks.h"
#include "ops/recurrent/spec.h"
#include "samebits/sequences.h"

namespace samebits::ops::recurrent {

/// `view` has passed `check::tensor`. Checks that it has the axes of `layout`, such as "T, C", after a B unless packed.
void check_token_axes(const check::Named& view, std::string_view layout, const SequenceOptions& options);

/// `[B, T, ...]`, or a packed `[T, ...]` as a batch of one, with axes of extent 1 after its own.
View4 token_view(const TensorView& view, const SequenceOptions& options);

/// `tokens` has passed `check_token_axes`, and `state` `check::tensor`. `entry` is the shape of one slot.
Sequences describe(const check::Named& tokens, const MutableTensorView& state, const Dims& entry,
                   const SequenceOptions& options);

/// Lists the index arrays, the state and the snapshots. All else that the call reads has been listed.
void list_memory(check::Footprint& memory, const MutableTensorView& state, const SequenceOptions& options);

/// For the CPU back end, which can read index arrays: offsets don't fall, and no sequence writes another's slot.
void check_on_host(const Sequences& sequences);

/// Whether the view starts on a multiple of `bytes`, and so does every step along its first `axes` axes.
bool aligned(const View4& view, int axes, int bytes);

/// The same for each state and snapshot.
bool states_aligned(const Sequences& sequences, int axes, int bytes);

}  // namespace samebits::ops::recurrent
