// Finds a block's next item. Blocks draw tickets from one counter, and a ticket names a head and a *slot* for one block
// of rows. A dense batch has a slot for each block. In a packed one, the nth run of rows has the slots from
// n + (its first row) / (rows of a block) on, which are always enough. So no kernel has to plan, and a few stay empty.
#pragma once

#include "device/ptx/exchange.cuh"
#include "ops/attention_backward/common/tiles.cuh"

namespace samebits::ops::attention_backward {

/// The runs of a packed tensor are the rows before the first sequence, the sequences, and the rows after the last.
template <auto C>
SB_INLINE int first_slot(const Sequences& sequences, int run) {
  if (run == 0) return 0;
  return run + static_cast<int>(clamped<i64>(sequences.q_offsets.index_or(run - 1, 0), 0, sequences.q_rows)) / C.rows();
}

/// The warp narrows the search down 32 times at each step.
template <auto C>
SB_INLINE int run_of_slot(const Sequences& sequences, int slot) {
  int run = 0;
#pragma unroll 1
  for (int candidates = sequences.count_with_padding(); candidates > 1;) {
    const int step = ceil_div(candidates, core::warp_threads);
    const int own = core::lane_index() * step;
    const bool reached = own < candidates && first_slot<C>(sequences, run + own) <= slot;
    const int skipped = greater(__popc(__ballot_sync(core::all_lanes, reached)) - 1, 0) * step;
    run += skipped;
    candidates = lesser(step, candidates - skipped);
  }
  return run;
}

template <auto C>
SB_INLINE Item next_item(const ParamsOf<C>& p) {
  const Sequences& sequences = p.sequences;
#pragma unroll 1
  for (;;) {
    u32 ticket = 0;
    if (core::lane_index() == 0) ticket = static_cast<u32>(ptx::fetch_and_increment(p.tickets));
    ticket = __shfl_sync(core::all_lanes, ticket, 0);
    if (ticket >= p.items) return {.batch = -1};

    // The order ends at column 0, where a causal mask leaves the least work: the first queries, or the last keys.
    const auto [batch_and_head, column] = p.order[static_cast<int>(ticket)];
    int block = C.keys_resident() ? p.slots - 1 - column : column;
    int index = p.heads.quotient(batch_and_head);
    if (sequences.q_offsets) {
      const int run = run_of_slot<C>(sequences, block);
      block -= first_slot<C>(sequences, run);
      index = run == 0 ? sequences.count + 1 : run - 1;
    }
    const Sequence sequence = trimmed(sequences[index]);
    if (block < 0 || block >= ceil_div(sequence.rows.size(), C.rows())) continue;

    const int first_row = sequence.rows.begin + block * C.rows();
    const int head = p.heads.remainder(batch_and_head);
    return {.sequence = sequence,
            .first_row = first_row,
            .tiles = tiles_seen_by<C>(sequence, {first_row, first_row + C.rows()}),
            .batch = sequences.q_batch(index),
            .head = head,
            .streamed_batch = sequences.kv_batch(index),
            .streamed_head = C.keys_resident() ? head * p.group.value() : p.group.quotient(head)};
  }
}

}  // namespace samebits::ops::attention_backward
