// The threads that share a row, and how they read it and fold it. A kernel is written once, as passes over its spans,
// and `Shape::reach` decides whether a pass is straight-line code on registers or a loop.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/shared.cuh"
#include "ops/rows/tile.cuh"

namespace samebits::ops::rows {

template <class T = u8>
SB_INLINE T* shared_at(int offset) {
  extern __shared__ __align__(16) u8 row_shared[];
  return reinterpret_cast<T*>(row_shared + offset);
}

template <class T>
SB_INLINE T& shared_variable() {
  __shared__ T variable;
  return variable;
}

/// The balanced tree over `Held · Lanes` terms, where `term(j)` in lane l is number `j · Lanes + l`. All lanes get it.
///
/// While a lane has several partial sums, it trades half of them with its partner and keeps the rest, so the shuffles
/// halve at each level. The lane's low bits then say which j it has.
template <int Held, int Lanes, class Fold, class Term>
SB_INLINE float tree_across(Fold fold, const Term& term) {
  float parts[Held];
#pragma unroll
  for (int j = 0; j < Held; ++j) parts[j] = term(j);
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int j = 0; j < Held / 2; ++j) {
      if (j * 2 * bit >= Held || bit >= Held) continue;
      const float even = parts[2 * j];
      const float odd = parts[2 * j + 1];
      parts[j] = fold(upper ? odd : even, __shfl_xor_sync(~0U, upper ? even : odd, bit));
    }
    if (bit >= Held) parts[0] = fold(parts[0], __shfl_xor_sync(~0U, parts[0], bit));
  }
  return tree<greater(Held / Lanes, 1)>(fold, [&](int j) {
    float part = parts[j];
#pragma unroll
    for (int bit = 1; bit < lesser(Held, Lanes); bit *= 2) part = fold(part, __shfl_xor_sync(~0U, part, bit));
    return part;
  });
}

/// A lane's place in a span.
struct Span {
  int slot;   // among its block's spans
  int first;  // the index of the lane's first element
  int left;   // the row's elements from there on
};

/// Span s of a row belongs to block `s % blocks` of the cluster, in slot `s / blocks`.
template <Shape S>
class Team {
 public:
  SB_INLINE explicit Team(const Batch& batch) : batch_(batch), length_(batch.length) {}

  /// Calls `work(row)` for each of the team's rows. Lanes left over in a warp get a row of length 0.
  template <class Work>
  SB_INLINE void for_each_row(const Work& work) {
    ptx::wait_for_prior_grid();
    ptx::allow_next_grid();
    const auto rows = static_cast<u32>(batch_.rows);
    if constexpr (S.reach == Reach::lanes) {
      constexpr u32 in_block = S.max_threads() / S.lanes;
      for (u32 first = blockIdx.x * in_block; first < rows; first += gridDim.x * in_block) {
        const u32 row = first + threadIdx.x / S.lanes;
        length_ = row < rows ? batch_.length : 0;
        work(batch_[static_cast<int>(lesser(row, rows - 1))]);
      }
    } else {
      for (u32 row = blockIdx.x >> log2_blocks(); row < rows; row += gridDim.x >> log2_blocks()) {
        work(batch_[static_cast<int>(row)]);
      }
      if (blocks() > 1) {  // no block may end while another reads its table
        ptx::cluster_arrive();
        ptx::cluster_wait();
      }
    }
  }

  template <class Visit>
  SB_INLINE void for_each_span(const Visit& visit) const {
    if constexpr (S.reach == Reach::cluster) {
#pragma unroll 1
      for (int slot = warp_; slot * blocks() + block() < spans(); slot += warps()) visit(span(slot));
    } else {
      visit(span(S.reach == Reach::block ? warp_ : 0));
    }
  }

  /// The largest element that `source` has, or NaN.
  template <class Source>
  SB_INLINE float largest(const Source& source) {
    // The order is free, so a warp makes one entry of all its spans.
    float own = -infinity();
    for_each_span([&](const Span& span) { own = Larger()(own, source(span).largest()); });
    own = tree_across<1, S.lanes>(Larger(), [&](int) { return own; });
    if constexpr (S.reach == Reach::lanes) return own;
    auto* table = next_table<float>();
    if (lane() == 0) table[warp_] = own;
    return fold_entries(table, warps() * blocks(), Larger(), -infinity());
  }

  /// The sum of `term(x)` over the row, in the order of spec.h. The padding's term is +0.
  template <class Source, class Term>
  SB_INLINE float sum(const Source& source, const Term& term) {
    const auto of_span = [&](const Span& span) {
      const auto tile = source(span);
      return tree_across<S.held, S.lanes>(
          Plus(), [&](int j) { return tree<S.run>(Plus(), [&](int i) { return term(tile[i]); }, j * S.run); });
    };
    if constexpr (S.reach == Reach::lanes) return of_span(span(0));
    auto* table = next_table<float>();
    for_each_span([&](const Span& span) {
      const float value = of_span(span);
      if (lane() == 0) table[span.slot] = value;
    });
    return fold_entries(table, spans(), Plus(), 0);
  }

  /// What the block's first warp computes, in every thread. A barrier lies between any two calls.
  template <class Compute>
  SB_INLINE auto by_first_warp(const Compute& compute) const {
    auto& answer = shared_variable<decltype(compute())>();
    if (warp_ == 0) {
      const auto value = compute();
      if (lane() == 0) answer = value;
    }
    __syncthreads();
    return answer;
  }

  /// A table for this block to fill before `share`, and for the team to read after it. There are two, taken in turns:
  /// whoever has passed the `share` in between knows that all have read this one's last contents.
  template <class T>
  SB_INLINE T* next_table() {
    table_ = batch_.shared.table_bytes - table_;
    return shared_at<T>(table_);
  }

  SB_INLINE void share() const { S.reach == Reach::cluster ? ptx::cluster_share() : __syncthreads(); }

  template <class T>
  SB_INLINE T read(const T* entry, int block) const {
    return S.reach == Reach::cluster ? ptx::load_from_block(entry, block) : *entry;
  }

  /// Span `index`'s entry, in tables that have one for each slot.
  template <class T>
  SB_INLINE T read_span(const T* table, int index) const {
    return read(table + (index >> log2_blocks()), index & (blocks() - 1));
  }

  [[nodiscard]] SB_INLINE const SharedLayout& shared() const { return batch_.shared; }
  [[nodiscard]] SB_INLINE int length() const { return length_; }
  [[nodiscard]] SB_INLINE int spans() const { return static_cast<int>(ceil_div<u32>(length_, S.span())); }
  [[nodiscard]] SB_INLINE bool leads() const {
    return S.reach == Reach::lanes ? lane() == 0 && length_ > 0 : thread() == 0 && block() == 0;
  }
  [[nodiscard]] SB_INLINE int warp() const { return warp_; }
  static SB_INLINE int blocks() { return S.reach == Reach::cluster ? ptx::cluster_size() : 1; }
  static SB_INLINE int block() { return S.reach == Reach::cluster ? ptx::cluster_rank() : 0; }
  static SB_INLINE int threads() { return static_cast<int>(blockDim.x); }
  static SB_INLINE int warps() { return static_cast<int>(blockDim.x / 32); }
  static SB_INLINE int thread() { return static_cast<int>(threadIdx.x); }
  static SB_INLINE int lane() { return static_cast<int>(threadIdx.x % S.lanes); }

 private:
  static SB_INLINE int log2_blocks() { return __popc(blocks() - 1); }

  [[nodiscard]] SB_INLINE Span span(int slot) const {
    const int first = (slot * blocks() + block()) * S.span() + lane() * S.run;
    return {.slot = slot, .first = first, .left = length_ - first};
  }

  /// Shares the tables, and continues the tree over their first `count` entries.
  template <class Fold>
  SB_INLINE float fold_entries(const float* table, int count, Fold fold, float padding) const {
    share();
    const auto entry = [&](int j) {
      const float value = read_span(table, lesser(j * 32 + lane(), count - 1));  // no branch between the loads
      return j * 32 + lane() < count ? value : padding;
    };
    if constexpr (S.reach == Reach::block) return tree_across<1, 32>(fold, entry);

    // A scattered read from other blocks is slow, so only one warp makes it.
    return by_first_warp([&] {
      // The top two levels join up to four groups of 256 entries.
      static_assert(max_length == 4 * 256 * cluster_span);
      float low = padding;
      float high = padding;
#pragma unroll 1
      for (int group = 0; group * 256 < count; ++group) {
        const float value = tree_across<8, 32>(fold, [&](int j) { return entry(group * 8 + j); });
        if (group < 2) {
          low = fold(low, value);
        } else {
          high = fold(high, value);
        }
      }
      return fold(low, high);
    });
  }

  const Batch& batch_;
  int length_;
  int table_ = 0;
  // The shuffle tells the compiler that a warp takes its loop over spans as one.
  int warp_ = S.reach == Reach::cluster ? __shfl_sync(~0U, thread() / 32, 0) : thread() / 32;
};

/// A row whose spans are read as tiles. A team that holds its row loads it at once, and a cluster on each call.
template <Shape S, DType Type>
class Source {
 public:
  SB_INLINE Source(const Team<S>& team, const void* row, Padding padding = Padding::zero)
      : row_(row), padding_(padding) {
    if constexpr (S.reach != Reach::cluster) team.for_each_span([&](const Span& span) { held_ = load(span); });
  }

  /// Copies a cluster's spans to shared memory, as far as they fit. A warp reads only those that it has copied.
  SB_INLINE void stash(const Team<S>& team) {
    if constexpr (S.reach == Reach::cluster) {
      stash_ = team.shared().stash();
      stashed_ = team.shared().stash_bytes / span_bytes;
      __syncwarp();
      team.for_each_span([&](const Span& span) {
        if (span.slot < stashed_) copy(span);
      });
      ptx::wait_for_copies();
      __syncwarp();
    }
  }

  SB_INLINE Tile<S, Type> operator()(const Span& span) const {
    return S.reach == Reach::cluster ? part<S>(span, 0) : held_;
  }

  /// A cluster's tile of the smaller shape `Part`, from `offset` elements into the span.
  template <Shape Part>
  [[nodiscard]] SB_INLINE Tile<Part, Type> part(const Span& span, int offset) const {
    Tile<Part, Type> tile;
    if (span.slot < stashed_) {
      tile.load(place_of(span), offset + Team<S>::lane() * S.run, S.span());
    } else {
      tile.load(row_, span.first + offset, span.left - offset, padding_);
    }
    return tile;
  }

  /// One element, from global memory.
  SB_INLINE float operator[](int index) const { return load_element<Type>(row_, index); }

 private:
  static constexpr int span_bytes = S.span() * size_of(Type);

  [[nodiscard]] SB_INLINE u8* place_of(const Span& span) const { return shared_at(stash_ + span.slot * span_bytes); }

  [[nodiscard]] SB_INLINE Tile<S, Type> load(const Span& span) const {
    Tile<S, Type> tile;
    tile.load(row_, span.first, span.left, padding_);
    return tile;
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
      if (span.left + lane * S.run >= S.span()) {  // all but the last
#pragma unroll
        for (int byte = 0; byte < span_bytes; byte += 32 * 16) ptx::copy_16_bytes(to + byte, from + byte);
        return;
      }
#pragma unroll 1
      for (int byte = 0; byte < span_bytes; byte += 32 * 16) {
        if (byte / size_of(Type) < span.left - shift) {
          ptx::copy_16_bytes(to + byte, from + byte);
        } else {
          ptx::fill_16_bytes(to + byte, Tile<S, Type>::word_of(padding_));
        }
      }
    }
  }

  const void* row_;
  Padding padding_;
  int stash_ = 0;
  int stashed_ = 0;
  Tile<S, Type> held_;
};

}  // namespace samebits::ops::rows
