// Looks items and rows up in the queue. A whole warp does that together.
#pragma once

#include "device/core/roles.cuh"
#include "ops/attention/common/config.h"

namespace samebits::ops::attention {

/// A block's next ticket. Its first is its index.
SB_INLINE i64 draw_ticket(const Queue& queue) {
  i64 ticket = 0;
  if (core::lane_index() == 0) ticket = static_cast<i64>(atomicAdd(queue.tickets, 1ULL)) + gridDim.x;
  return __shfl_sync(core::all_lanes, ticket, 0);
}

/// With `MayPlan`, the queue may be one that the warp plans itself, a sequence in each lane.
template <bool MayPlan = true>
class QueueReader {
 public:
  static SB_INLINE bool in_lanes(const Queue& queue) { return MayPlan && queue.entries == nullptr; }

  /// The index of the sequence that this lane plans. Negative stands for none.
  static SB_INLINE int own_index(const Queue& queue, const Sequences& sequences) {
    return in_lanes(queue) && core::lane_index() < sequences.count_with_padding() ? core::lane_index() : -1;
  }

  /// `own` is that sequence, or an empty one.
  SB_INLINE QueueReader(const Queue& queue, const Sequences& sequences, const Heads& heads, int slots,
                        const Sequence& own)
      : queue_(queue), entries_(sequences.count_with_padding()) {
    if (in_lanes(queue)) {
      plan({.sequences = sequences, .heads = heads, .slots = slots, .split_eagerly = true}, own);
    } else {
      total_ = queue.before[entries_];
    }
  }

  [[nodiscard]] SB_INLINE const Queue::Sums& total() const { return total_; }

  /// The entry in whose span of `field(sums)` the `number` lies. It leaves `number` counting from that span's start.
  template <class Field>
  SB_INLINE Entry find(Field field, i64& number) const {
    if (in_lanes(queue_)) {
      const int lane = __popc(__ballot_sync(core::all_lanes, field(before_) <= number)) - 1;
      number -= __shfl_sync(core::all_lanes, field(before_), lane);
      return from_lane(own_, lane);
    }
    int first = 0;
#pragma unroll 1
    for (int count = entries_; count > 1;) {
      const int step = ceil_div(count, core::warp_threads);
      const int place = core::lane_index() * step;
      const bool reached = place < count && field(queue_.before[first + place]) <= number;
      const int skipped = (__popc(__ballot_sync(core::all_lanes, reached)) - 1) * step;
      first += skipped;
      count = lesser(step, count - skipped);
    }
    number -= field(queue_.before[first]);
    return queue_.entries[first];
  }

 private:
  SB_INLINE void plan(const Planner& planner, const Sequence& own) {
    own_ = planner.split(Entry::whole(own, core::lane_index(), planner.heads), 0);
    i64 slots = 0;
    exclusive_sum(own_.slots(planner.heads), slots);
    own_ = planner.fitted(own_, slots);
    own_.first_slot = static_cast<int>(exclusive_sum(own_.slots(planner.heads), slots));
    const int blocks = own_.blocks(planner.heads);
    before_ = {exclusive_sum(i64{blocks}, total_.first_items),
               exclusive_sum(blocks * own_.extra_splits, total_.extra_items),
               exclusive_sum(own_.split_rows(planner.heads), total_.split_rows)};
  }

  /// The sum over the lower lanes.
  template <class T>
  static SB_INLINE T exclusive_sum(T value, T& total) {
    T sum = value;
#pragma unroll
    for (int distance = 1; distance < core::warp_threads; distance *= 2) {
      const T lower = __shfl_up_sync(core::all_lanes, sum, distance);
      if (core::lane_index() >= distance) sum += lower;
    }
    total = __shfl_sync(core::all_lanes, sum, core::warp_threads - 1);
    return sum - value;
  }

  static SB_INLINE Entry from_lane(Entry entry, int lane) {
    Sequence& s = entry.sequence;
    const auto fetch = [&](auto&... fields) { ((fields = __shfl_sync(core::all_lanes, fields, lane)), ...); };
    fetch(s.rows.begin, s.rows.end, s.queries.begin, s.queries.end, s.keys.begin, s.keys.end, s.key_row);
    fetch(s.window.begin, s.window.end, entry.index, entry.pack_log2, entry.extra_splits, entry.first_slot);
    return entry;
  }

  const Queue& queue_;
  int entries_;
  Queue::Sums total_;
  Entry own_;
  Queue::Sums before_;
};

}  // namespace samebits::ops::attention
