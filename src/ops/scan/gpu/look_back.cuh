// A deterministic form of decoupled look-back, by which a tile learns its carries from the tiles before it.
//
// A piece publishes its total (aggregate) before it waits for anything, and the last piece of a group publishes the
// group's as soon as it has that of each child. Unlike in CUB, no inclusive prefix is ever published, so there is no
// chain of waits, and no choice that timing could make: each carry is the left-to-right fold of the siblings before it.
#pragma once

#include "device/ptx/exchange.cuh"
#include "ops/scan/gpu/stage.cuh"

namespace samebits::ops::scan {

template <class Value>
struct Words {
  static constexpr int count = words_of(sizeof(Value));
  u32 word[count] = {};

  Words() = default;
  SB_INLINE explicit Words(const Value& value) { memcpy(word, &value, sizeof value); }

  [[nodiscard]] SB_INLINE Value value() const {
    Value value;
    memcpy(&value, word, sizeof value);
    return value;
  }
};

/// The word of the tile states at which the total of the tile's ancestor at `level` starts. Its own piece is level 0.
template <class Value>
SB_INLINE u32 slot_of(const Params& params, const TileRange& tile, int level) {
  const int shift = outer_radix_bits * level;
  const auto own = static_cast<u32>(static_cast<u64>(tile.row * params.layout.length() + tile.begin) / piece_length);
  const u32 first = own - (tile.piece & ((1 << shift) - 1));
  return static_cast<u32>(params.states.level_start[level]) + (first >> shift) * Words<Value>::count;
}

/// Each word carries its own flag, so nothing needs a fence.
template <class Value>
SB_INLINE void publish(u64* slot, const Value& total) {
  const Words<Value> words(total);
#pragma unroll
  for (int i = 0; i < words.count; ++i) ptx::store_relaxed(slot + i, u64{1} << 32 | words.word[i]);
}

/// A total as one poll of its slot found it.
template <class Value>
struct PolledTotal {
  Words<Value> words;
  u32 flags = 1;

  SB_INLINE void poll(const u64* slot) {
#pragma unroll
    for (int i = 0; i < words.count; ++i) {
      const u64 word = ptx::load_relaxed(slot + i);
      words.word[i] = static_cast<u32>(word);
      flags &= static_cast<u32>(word >> 32);
    }
  }
};

/// Waits for the lane's sibling at each level of the mask. It asks for all at once, since a trip to L2 under load takes
/// over a microsecond.
template <class B>
SB_INLINE void await_siblings(const u64* states, const u32 (&slots)[outer_levels], u32 levels, int lane) {
  for (ptx::SpinTimeout timeout; levels != 0; timeout.tick()) {
    PolledTotal<typename B::Value> seen[outer_levels];
#pragma unroll
    for (int level = 0; level < outer_levels; ++level) {
      if ((levels >> level & 1) != 0) seen[level].poll(states + slots[level]);
    }
#pragma unroll
    for (int level = 0; level < outer_levels; ++level) {
      if ((levels >> level & seen[level].flags) == 0) continue;
      B::siblings(level)[lane] = seen[level].words.value();
      levels ^= 1 << level;
    }
  }
  __syncwarp();
}

/// The worker that ends a full piece calls this.
template <class B>
SB_INLINE void publish_piece(const Params& params, const TileRange& tile, const typename B::Value& total) {
  using Value = typename B::Value;
  if constexpr (B::tiling == Tiling::cluster) {
    static_assert(sizeof(Value) % 4 == 0);
    const Words<Value> words(total);
    const u32 slot = B::address(B::siblings(0) + ptx::cluster_rank());
    for (int rank = ptx::cluster_rank() + 1; rank < ptx::cluster_size(); ++rank) {
#pragma unroll
      for (int i = 0; i < words.count; ++i)
        ptx::dsmem_store_word(slot + 4 * i, words.word[i], B::siblings_barrier(), rank);
    }
  } else {
    publish(params.states.words + slot_of<Value>(params, tile, 0), total);
  }
}

/// Lane i fetches child i of the tile's group at every level, and then lane l folds level l.
template <class B>
SB_INLINE void look_back_in_workspace(const Params& params, const typename B::Monoid& monoid, const TileRange& tile) {
  using Value = typename B::Value;
  const int lane = ptx::fresh_thread_index() % core::warp_threads;
  // The levels whose group ends with this tile. There it needs its own total too.
  const int closed = tile.full ? lesser((__ffs(~tile.piece) - 1) / outer_radix_bits, outer_levels - 1) : 0;
  u32 slots[outer_levels];
  u32 wanted = 0;
#pragma unroll
  for (int level = 0; level < outer_levels; ++level) {
    const int digit = outer_digit(tile.piece, level);
    slots[level] = slot_of<Value>(params, tile, level) + (lane - digit) * Words<Value>::count;
    if (lane < digit || level < closed) wanted |= 1 << level;
    B::siblings(level)[lane] = monoid.identity();
  }

  // A group's total goes out before any wait at a higher level, or the waits would form a chain.
  const Value* siblings = B::siblings(lesser(lane, outer_levels - 1));
#pragma unroll 1
  for (int level = 0; level <= closed; ++level) {
    await_siblings<B>(params.states.words, slots, level < closed ? wanted & 1 << level : wanted >> closed << closed,
                      lane);
    const Value carry = fold<outer_radix - 1>(monoid, siblings, outer_radix - 1);
    if (level == closed && lane < outer_levels) B::carries()[lane] = carry;
    if (level < closed && lane == level) {
      publish(params.states.words + slot_of<Value>(params, tile, level + 1), monoid(carry, siblings[outer_radix - 1]));
    }
    __syncwarp();
  }
}

/// Fills `B::carries()`. The producer warp runs this while the tile loads.
template <class B>
SB_INLINE void look_back(const Params& params, const typename B::Monoid& monoid, const TileRange& tile) {
  if constexpr (takes_tickets(B::tiling)) {
    look_back_in_workspace<B>(params, monoid, tile);
  } else if constexpr (B::tiling == Tiling::cluster) {
    const int rank = ptx::cluster_rank();
    if (core::lane_index() == 0) {
      ptx::mbarrier_arrive_expect_tx(B::siblings_barrier(), rank * sizeof(typename B::Value));
      ptx::mbarrier_wait(B::siblings_barrier(), 0);
      B::carries()[0] = fold<max_cluster - 1>(monoid, B::siblings(0), rank);
    }
    __syncwarp();
  }
}

}  // namespace samebits::ops::scan
