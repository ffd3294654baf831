#include "ops/recurrent/check.h"

#include <algorithm>
#include <unordered_map>

#include "samebits/text.h"

namespace samebits::ops::recurrent {
namespace {

using enum Error::Kind;

/// The limit on tokens, and on sequences. Sums of the two fit an int.
constexpr i64 max_count = i64{1} << 30;

/// The view's first axis, and then those from `rest` on.
View4 slot_view(const MutableTensorView& view, int rest) {
  View4 result = {view.data, view.dtype, {view.shape[0], 1, 1, 1}, {view.strides[0]}};
  for (int axis = rest; axis < view.rank(); ++axis) {
    result.shape[axis - rest + 1] = view.shape[axis];
    result.stride[axis - rest + 1] = view.strides[axis];
  }
  return result;
}

Dims joined(Dims outer, const Dims& inner) {
  for (const i64 extent : inner) outer.push_back(extent);
  return outer;
}

/// Checks a shape of `[B, steps]` and then `entry`, and returns the steps that can be used.
int steps_of(const check::Named& view, const Dims& entry, const Sequences& sequences) {
  const i64 least = sequences.packed ? 0 : sequences.tokens;
  const i64 steps = view.shape->rank() > 1 ? (*view.shape)[1] : least;
  if (*view.shape != joined({sequences.count, greater(steps, least)}, entry)) {
    fail(value, view.name, " has shape ", *view.shape, "; it must be ", joined({sequences.count, least}, entry),
         ", or longer along axis 1");
  }
  return static_cast<int>(lesser<i64>(steps, sequences.tokens));
}

void describe_snapshots(Sequences& sequences, const Dims& entry, const SequenceOptions& options, Device device) {
  if (options.snapshots && options.snapshot_slots) {
    fail(value, "snapshots and snapshot_slots are both given; a call takes at most one of them");
  }
  sequences.snapshots = sequences.state;
  if (const auto& snapshots = options.snapshots) {
    check::tensor({"snapshots", *snapshots}, {sequences.state.dtype}, device);
    sequences.snapshot_steps = steps_of({"snapshots", *snapshots}, entry, sequences);
    sequences.snapshots = slot_view(*snapshots, 2);
    sequences.step_stride = snapshots->shape[1] > 1 ? snapshots->strides[1] : 0;
  }
  if (const auto& slots = options.snapshot_slots) {
    check::tensor({"snapshot_slots", *slots}, check::indices, device);
    sequences.snapshot_steps = steps_of({"snapshot_slots", *slots}, {}, sequences);
    sequences.snapshot_slots = {slots->data, slots->strides[0], slots->dtype};
    sequences.slots_step_stride = slots->strides[1];
  }
}

}  // namespace

void check_token_axes(const check::Named& view, std::string_view layout, const SequenceOptions& options) {
  if (view.shape->rank() != std::ranges::count(layout, ',') + (options.offsets ? 1 : 2)) {
    fail(value, view.name, " has shape ", *view.shape, "; it must be [B, ", layout, "], or [", layout,
         "] with offsets");
  }
}

View4 token_view(const TensorView& view, const SequenceOptions& options) {
  View4 result = {const_cast<void*>(view.data), view.dtype, {1, 1, 1, 1}};
  const int first = options.offsets ? 1 : 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    result.shape[first + axis] = view.shape[axis];
    result.stride[first + axis] = view.strides[axis];
  }
  return result;
}

Sequences describe(const check::Named& tokens, const MutableTensorView& state, const Dims& entry,
                   const SequenceOptions& options) {
  const Device device = tokens.device;
  const Dims& shape = *tokens.shape;
  const i64 length = shape[options.offsets ? 0 : 1];
  i64 count = shape[0];
  if (const auto& offsets = options.offsets) {
    if (offsets->rank() != 1 || offsets->shape[0] < 1 || offsets->shape[0] > max_count) {
      fail(value, "offsets has shape ", offsets->shape, "; it must be [B + 1], with B under 2^30");
    }
    count = offsets->shape[0] - 1;
  }
  if (length >= max_count || (!options.offsets && count * greater<i64>(length, 1) >= max_count)) {
    fail(value, tokens.name, " has shape ", shape, "; it must have fewer than 2^30 tokens");
  }

  const i64 least = options.slots ? 0 : count;
  const i64 pool = state.rank() > 0 ? state.shape[0] : least;
  if (state.shape != joined({greater(pool, least)}, entry)) {
    fail(value, "state has shape ", state.shape, "; it must be ", joined({greater(pool, least)}, entry),
         pool < least ? ", or have more slots, unless slots is given" : "");
  }

  Sequences sequences;
  sequences.count = static_cast<int>(count);
  sequences.tokens = static_cast<int>(length);
  sequences.packed = options.offsets.has_value();
  sequences.update_state = options.update_state;
  sequences.offsets = check::vector("offsets", options.offsets, count + 1, check::indices, device);
  sequences.slots = check::vector("slots", options.slots, count, check::indices, device);
  sequences.has_state =
      check::vector("has_state", options.has_state, count, {DType::boolean, DType::i32, DType::i64}, device);
  sequences.state = slot_view(state, 1);
  describe_snapshots(sequences, entry, options, device);
  return sequences;
}

void list_memory(check::Footprint& memory, const MutableTensorView& state, const SequenceOptions& options) {
  memory.reads("offsets", options.offsets);
  memory.reads("slots", options.slots);
  memory.reads("has_state", options.has_state);
  memory.reads("snapshot_slots", options.snapshot_slots);
  options.update_state || options.snapshot_slots ? memory.writes({"state", state}) : memory.reads({"state", state});
  if (options.snapshots) memory.writes({"snapshots", *options.snapshots});
}

void check_on_host(const Sequences& sequences) {
  check::rising_on_host("offsets", sequences.offsets, sequences.count + 1, sequences.tokens);
  struct Use {
    int sequence;
    bool written;
  };
  std::unordered_map<i64, Use> uses;  // of each slot: its first user, and whether anyone writes it
  const auto use = [&](i64 slot, int sequence, bool written) {
    if (slot < 0 || slot >= sequences.state.shape[0]) return;
    Use& first = uses.try_emplace(slot, Use{sequence, written}).first->second;
    first.written = first.written || written;
    if (first.sequence != sequence && first.written) {
      fail(value, "sequences ", first.sequence, " and ", sequence, " both name slot ", slot,
           " of state; a slot that the call writes must belong to one sequence");
    }
  };
  for (int index = 0; index < sequences.spans(); ++index) {
    const Span span = sequences.span(index);
    if (span.padding() || span.length == 0) continue;
    use(span.slot, span.sequence, sequences.update_state);
    for (int step = 0; sequences.snapshot_slots && step < lesser(span.length, sequences.snapshot_steps); ++step) {
      use(sequences.snapshot_slot(span.sequence, step), span.sequence, true);
    }
  }
}

bool aligned(const View4& view, int axes, int bytes) {
  u64 steps = 0;
  for (int axis = 0; axis < axes; ++axis) steps |= view.shape[axis] > 1 ? view.stride[axis] : 0;
  return ((reinterpret_cast<u64>(view.data) | steps * size_of(view.dtype)) & (bytes - 1)) == 0;
}

bool states_aligned(const Sequences& sequences, int axes, int bytes) {
  const i64 step = sequences.step_stride * size_of(sequences.state.dtype);
  return aligned(sequences.state, axes, bytes) && aligned(sequences.snapshots, axes, bytes) && step % bytes == 0;
}

}  // namespace samebits::ops::recurrent
