// How a team reads a row. A cluster caches the row in shared memory, so that only its first pass reads global memory.
// All that is said of a cluster here holds for a lone block too.
#pragma once

#include "device/ptx/copy.cuh"
#include "device/ptx/global.cuh"
#include "ops/rows/gpu/team.cuh"

namespace samebits::ops::rows {

/// A row whose spans are read as fragments. A team that holds its row loads it at once, and a cluster on each call.
template <Shape S, DType Type>
class RowReader {
 public:
  SB_INLINE RowReader(const Team<S>& team, const void* row, Padding padding = Padding::zero)
      : row_(row), padding_(padding) {
    if constexpr (S.loops()) {
      asm("" : "+l"(row_));  // or the compiler works the address out again for every span
      __builtin_assume(__isGlobal(row_));
    } else {
      team.for_each_span([&](const Span& span) { held_ = load(span); });
    }
  }

  /// Copies a cluster's spans to shared memory, as far as they fit. A warp reads only those that it has copied.
  SB_INLINE void cache(const Team<S>& team) {
    if constexpr (S.loops()) {
      claim_cache(team.shared().cache(), team.shared().cache_bytes);
      start_copies(team);
      ptx::cp_async_wait_all();
      __syncwarp();
    }
  }

  /// Replaces `cache` before a pass that takes each span from `on_arrival`.
  SB_INLINE void start_caching(const Team<S>& team) {
    if constexpr (S.loops()) {
      claim_cache(team.shared().cache(), team.shared().cache_bytes);
      if constexpr (S.run > 1) start_copies(team);
    }
  }

  /// Caches an aligned gradient. Call it before the row's own `start_caching`, whose first pass then waits for both.
  SB_INLINE void start_caching_gradient(const Team<S>& team) {
    if constexpr (S.loops() && S.run > 1) {
      claim_cache(team.shared().grad_cache(), team.shared().grad_cache_bytes);
      start_copies(team);
    }
  }

  /// Reads a span in the first pass, without waiting for the rest of the row.
  SB_INLINE auto on_arrival(const Team<S>& team, const Span& span) const {
    if constexpr (S.loops() && S.run == 1) {
      return in_runs(team, span);
    } else {
      if (span.slot < cached_) {
        if (team.has(span.slot + 2 * team.warps())) {
          ptx::cp_async_wait<2>();
        } else if (team.has(span.slot + team.warps())) {
          ptx::cp_async_wait<1>();
        } else {
          ptx::cp_async_wait<0>();
        }
        __syncwarp();
      }
      return (*this)(span);
    }
  }

  SB_INLINE Fragment<S, Type> operator()(const Span& span) const { return S.loops() ? part<S>(span, 0) : held_; }

  static constexpr int part_length = 8;

  /// Calls `visit(values, first)` for a lane's elements from `first` on, a few at a time, so that the code stays short.
  template <class Visit>
  SB_INLINE void for_each_part(const Span& span, const Visit& visit) const {
    constexpr Shape shape = {.reach = S.reach, .held = part_length / S.run, .run = S.run};
#pragma unroll 1
    for (int first = 0; first < S.per_lane(); first += part_length) visit(part<shape>(span, first * S.lanes), first);
  }

  /// What lies `offset` elements past a lane's first, and inside the row.
  [[nodiscard]] SB_INLINE float element(const Span& span, int offset) const {
    if (span.slot >= cached_) return (*this)[span.first + offset];
    return load_element<Type>(place_of(span), Team<S>::lane() * S.run + offset);
  }

  /// One element, from global memory.
  SB_INLINE float operator[](int index) const { return load_element<Type>(row_, index); }

 private:
  static constexpr int span_bytes = S.span() * size_of(Type);

  static SB_INLINE bool is_whole(const Span& span) { return span.left + Team<S>::lane() * S.run >= S.span(); }

  [[nodiscard]] SB_INLINE u8* place_of(const Span& span) const { return shared_at(cache_ + span.slot * span_bytes); }

  /// A cluster's fragment of the smaller shape `Part`, from `offset` elements into the span.
  template <Shape Part>
  [[nodiscard]] SB_INLINE Fragment<Part, Type> part(const Span& span, int offset) const {
    Fragment<Part, Type> fragment;
    if (span.slot < cached_) {
      fragment.load(place_of(span), offset + Team<S>::lane() * S.run, S.span());
    } else {
      fragment.load(row_, span.first + offset, span.left - offset, padding_);
    }
    return fragment;
  }

  [[nodiscard]] SB_INLINE Fragment<S, Type> load(const Span& span) const {
    Fragment<S, Type> fragment;
    if (S.loops() && is_whole(span)) {
      fragment.load(row_, span.first, S.span());
    } else {
      fragment.load(row_, span.first, span.left, padding_);
    }
    return fragment;
  }

  SB_INLINE void claim_cache(int offset, int bytes) {
    cache_ = offset;
    cached_ = bytes / span_bytes;
  }

  /// One group of copies for each of the warp's spans.
  SB_INLINE void start_copies(const Team<S>& team) {
    __syncwarp();
    team.for_each_span([&](const Span& span) {
      if (span.slot < cached_) copy(span);
      ptx::cp_async_commit();
    });
  }

  /// Caches a span that moves element by element, and reads it back in runs, whose sums need fewer shuffles. What the
  /// cache has no room for passes through the warp's own buffer. Meanwhile L2 fetches the warp's next span.
  SB_INLINE auto in_runs(const Team<S>& team, const Span& span) const {
    constexpr Shape shape = {.reach = S.reach, .held = 2 * size_of(Type), .run = 16 / size_of(Type)};
    const int lane = team.lane();
    const int next = span.first + team.warps() * team.blocks() * S.span() + lane * (S.per_lane() - 1);
    if (next < team.length()) ptx::prefetch_to_l2(static_cast<const u8*>(row_) + i64{next} * size_of(Type));
    u8* place = span.slot < cached_ ? place_of(span) : shared_at(team.shared().buffers() + team.warp() * span_bytes);
    __syncwarp();
    load(span).store(place, lane, S.span());
    __syncwarp();
    Fragment<shape, Type> runs;
    runs.load(place, lane * shape.run, S.span());
    return runs;
  }

  SB_INLINE void copy(const Span& span) const {
    const int lane = Team<S>::lane();
    if constexpr (S.run == 1) {
      load(span).store(place_of(span), lane, S.span());
    } else {
      constexpr int per_copy = 16 / size_of(Type);
      const int shift = lane * (per_copy - S.run);
      const u8* from = static_cast<const u8*>(row_) + i64{span.first + shift} * size_of(Type);
      const u32 to = static_cast<u32>(__cvta_generic_to_shared(place_of(span))) + lane * 16;
      if (is_whole(span)) {
#pragma unroll
        for (int byte = 0; byte < span_bytes; byte += 32 * 16) {
          ptx::cp_async_16(to + byte, from + byte);
        }
        return;
      }
#pragma unroll 1
      for (int byte = 0; byte < span_bytes; byte += 32 * 16) {
        if (byte / size_of(Type) < span.left - shift) {
          ptx::cp_async_16(to + byte, from + byte);
        } else {
          ptx::fill_16_bytes(to + byte, Fragment<S, Type>::word_of(padding_));
        }
      }
    }
  }

  const void* row_;
  Padding padding_;
  int cache_ = 0;
  int cached_ = 0;
  Fragment<S, Type> held_;
};

}  // namespace samebits::ops::rows
