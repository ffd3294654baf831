// A lane's run of neighbouring channels, for both passes.
#pragma once

#include "device/ptx/convert.cuh"
#include "device/ptx/global.cuh"
#include "ops/rope/gpu/config.h"

namespace samebits::ops::rope {

template <Config C>
SB_INLINE int first_channel() {
  return static_cast<int>(threadIdx.x % C.lanes) * run;
}

/// For channel `i` of the run, as is the next.
template <Config C>
SB_INLINE bool channel_turns(const Problem& p, int i) {
  return first_channel<C>() + (C.aligned ? 0 : i) < p.rotary_dim;
}

template <Config C>
SB_INLINE Pairing channel_pairing(const Problem& p, int i) {
  if constexpr (!C.aligned || C.interleaved) return pairing_of(first_channel<C>() + i, p.rotary_dim, C.interleaved);
  const Pairing of_first = pairing_of(first_channel<C>(), p.rotary_dim & -(2 * run), false);
  return {of_first.partner + i, of_first.pair + i, of_first.is_first};
}

/// A lane's channels of one head, or their partners, as they lie in memory.
template <Config C>
struct Run {
  alignas(16) u32 words[run / 2] = {};

  /// Element i is channel `channel_of(i)`, or 0 if that is not under `end`.
  template <class ChannelOf>
  static SB_INLINE Run load(const u16* head, int end, ChannelOf channel_of) {
    Run loaded;
    if constexpr (C.aligned) {
      if (channel_of(0) < end)
        *reinterpret_cast<uint4*>(loaded.words) = *reinterpret_cast<const uint4*>(head + channel_of(0));
    } else {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if (channel_of(i) < end) loaded.words[i / 2] |= u32{head[channel_of(i)]} << 16 * (i % 2);
      }
    }
    return loaded;
  }

  /// Rounds `value_of(i)` to the type.
  template <class ValueOf>
  static SB_INLINE Run of(ValueOf value_of) {
    Run rounded;
#pragma unroll
    for (int i = 0; i < run; i += 2) rounded.words[i / 2] = ptx::pack_pair<C.x>(value_of(i), value_of(i + 1));
    return rounded;
  }

  SB_INLINE float operator[](int i) const { return ptx::widen<C.x>(words[i / 2] >> 16 * (i % 2)); }
};

/// Stores the first `count` elements of these words.
template <bool Aligned, class Element, int Words>
SB_INLINE void store_run(Element* to, const u32 (&words)[Words], int count) {
  if constexpr (Aligned && Words == 4) {
    if (count > 0) ptx::store_u32x4(to, words);
  } else if constexpr (Aligned) {
    if (count > 0) *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
  } else {
    constexpr int in_word = run / Words;
#pragma unroll
    for (int i = 0; i < run; ++i) {
      if (i < count) to[i] = static_cast<Element>(words[i / in_word] >> 32 / in_word * (i % in_word));
    }
  }
}

}  // namespace samebits::ops::rope
