#pragma once

#include "device/ptx/convert.cuh"
#include "device/ptx/pairs.cuh"
#include "ops/rows/spec.h"

namespace samebits::ops::rows {

/// The larger, or NaN if either is.
struct Larger {
  SB_INLINE float operator()(float a, float b) const { return elementary::at_least(a, b); }
};

struct Plus {
  SB_INLINE float operator()(float a, float b) const { return a + b; }
};

/// Folds `Count` terms from `term(first)` on, as a balanced tree.
template <int Count, class Fold, class Term>
SB_INLINE float tree(Fold fold, const Term& term, int first = 0) {
  if constexpr (Count == 1) {
    return term(first);
  } else {
    return fold(tree<Count / 2>(fold, term, first), tree<Count / 2>(fold, term, first + Count / 2));
  }
}

template <DType Type>
SB_INLINE float load_element(const void* row, int index) {
  if constexpr (Type == DType::f32) {
    return static_cast<const float*>(row)[index];
  } else {
    return ptx::widen<Type>(static_cast<const u16*>(row)[index]);
  }
}

template <DType Type>
SB_INLINE void store_element(void* row, int index, float value) {
  if constexpr (Type == DType::f32) {
    static_cast<float*>(row)[index] = value;
  } else {
    static_cast<u16*>(row)[index] = static_cast<u16>(ptx::pack_pair<Type>(value, 0));
  }
}

/// What stands for the elements past a row's end.
enum class Padding : u8 { zero, minus_infinity };

/// One lane's part of a span, in registers, packed as in memory. A run is wholly inside its row or wholly outside.
template <Shape S, DType Type>
class Fragment {
 public:
  /// Element i is `value(i)`, rounded.
  template <class Value>
  static SB_INLINE Fragment of(const Value& value) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < S.per_lane(); i += per_word) {
      u32& word = fragment.runs_[i / S.run].words[i % S.run / per_word];
      if constexpr (Type == DType::f32) {
        word = bits_of(value(i));
      } else {
        word = ptx::pack_pair<Type>(value(i), per_word == 2 ? value(i + per_word - 1) : 0);
      }
    }
    return fragment;
  }

  static constexpr u32 word_of(Padding padding) {
    if (padding == Padding::zero) return 0;
    return Type == DType::f32 ? 0xFF800000 : Type == DType::bf16 ? 0xFF80FF80 : 0xFC00FC00;
  }

  /// Of the elements from `row[first]` on, `left` are inside the row. The runs lie `step` apart.
  SB_INLINE void load(const void* row, int first, int left, Padding padding = Padding::zero, int step = S.step()) {
    const u8* start = static_cast<const u8*>(row) + i64{first} * size;
#pragma unroll
    for (int j = 0; j < S.held; ++j) {
      for (u32& word : runs_[j].words) word = word_of(padding);
      if (j * step >= left) continue;
      if constexpr (run_bytes == 2) {
        runs_[j].words[0] = *reinterpret_cast<const u16*>(start + i64{j} * step * size);
      } else {
        runs_[j] = *reinterpret_cast<const Run*>(start + i64{j} * step * size);
      }
    }
  }

  SB_INLINE void store(void* row, int first, int left) const {
    u8* start = static_cast<u8*>(row) + i64{first} * size;
#pragma unroll
    for (int j = 0; j < S.held; ++j) {
      if (j * S.step() >= left) continue;
      if constexpr (run_bytes == 2) {
        *reinterpret_cast<u16*>(start + i64{j} * S.step() * size) = static_cast<u16>(runs_[j].words[0]);
      } else {
        *reinterpret_cast<Run*>(start + i64{j} * S.step() * size) = runs_[j];
      }
    }
  }

  SB_INLINE float operator[](int i) const {
    const u32 word = runs_[i / S.run].words[i % S.run / per_word];
    if (i % per_word == 0) return ptx::widen<Type>(word);
    return Type == DType::bf16 ? float_of(word & 0xFFFF0000) : ptx::widen<Type>(word >> 16);
  }

  /// The largest element, or NaN.
  [[nodiscard]] SB_INLINE float largest() const {
    return extreme(Larger(), [](auto a, auto b) { return ptx::larger_pair<Type>(a, b); });
  }

  /// The smallest element that is a number.
  [[nodiscard]] SB_INLINE float smallest() const {
    return extreme([](float a, float b) { return fminf(a, b); },
                   [](auto a, auto b) { return ptx::smaller_pair<Type>(a, b); });
  }

 private:
  /// 16-bit elements are compared two at a time.
  template <class Fold, class FoldPairs>
  [[nodiscard]] SB_INLINE float extreme(Fold fold, FoldPairs fold_pairs) const {
    if constexpr (per_word == 1) {
      return tree<S.per_lane()>(fold, [&](int i) { return (*this)[i]; });
    } else {
      u32 pair = runs_[0].words[0];
#pragma unroll
      for (int i = 2; i < S.per_lane(); i += 2) pair = fold_pairs(pair, runs_[i / S.run].words[i % S.run / 2]);
      return fold(ptx::widen<Type>(pair), ptx::widen<Type>(pair >> 16));
    }
  }

  static constexpr int size = size_of(Type);
  static constexpr int run_bytes = S.run * size;
  static constexpr int per_word = lesser<int>(4 / size, S.run);

  struct alignas(clamped(run_bytes, 4, 16)) Run {
    u32 words[S.run / per_word];
  };

  Run runs_[S.held];
};

}  // namespace samebits::ops::rows
