#pragma once

#include "device/ptx/convert.cuh"
#include "ops/quantize/common/config.h"

namespace samebits::ops::quantize {

/// A value of the unsigned type that is as wide as `Type`.
template <DType Type>
constexpr auto code_of() {
  if constexpr (size_of(Type) == 1) return u8{};
  if constexpr (size_of(Type) == 2) return u16{};
  if constexpr (size_of(Type) == 4) return u32{};
}

/// A run of `Length` values in registers, packed as in memory. A whole, dense and aligned run moves in vectors, and any
/// other element by element. Offsets and strides count elements, which in FP4 are pairs; a `length` counts values.
template <DType Type, int Length = run_length>
class PackedRun {
 public:
  /// Elements past `length` are 0.
  SB_INLINE void load(const void* tensor, i64 offset, i64 stride, int length) {
    const Element* first = static_cast<const Element*>(tensor) + offset;
    if (is_vector(first, stride, length)) {
      packed_ = *reinterpret_cast<const Packed*>(first);
      return;
    }
    packed_ = {};
#pragma unroll
    for (int i = 0; i < Length; i += per_element) {
      packed_.words[i / per_word] |= (i < length ? u32{*first} : 0) << shift(i);
      first += stride;
    }
  }

  SB_INLINE void store(void* tensor, i64 offset, i64 stride, int length) const {
    Element* first = static_cast<Element*>(tensor) + offset;
    if (is_vector(first, stride, length)) {
      *reinterpret_cast<Packed*>(first) = packed_;
      return;
    }
#pragma unroll
    for (int i = 0; i < Length; i += per_element) {
      if (i < length) *first = static_cast<Element>(bits(i));
      first += stride;
    }
  }

  SB_INLINE float operator[](int i) const { return ptx::widen<Type>(bits(i)); }

  /// The largest magnitude as FP32 bits, where NaN is above infinity. 16-bit values are compared two at a time.
  [[nodiscard]] SB_INLINE u32 largest() const {
    u32 most = 0;
#pragma unroll
    for (const u32 word : packed_.words) {
      most = is_16_bit(Type) ? __vmaxu2(most, word & 0x7FFF7FFF) : greater(most, word & 0x7FFFFFFF);
    }
    return __float_as_uint(ptx::widen<Type>(is_16_bit(Type) ? greater(most & 0xFFFF, most >> 16) : most));
  }

  /// Sets value i to `value(i)`, rounded.
  template <class Value>
  SB_INLINE void fill(Value value) {
#pragma unroll
    for (int i = 0; i < Length; i += per_word) {
      u32& word = packed_.words[i / per_word];
      if constexpr (Type == DType::e2m1x2) {
        word = ptx::pack_e2m1([&](int j) { return value(i + j); });
      } else if constexpr (is_fp8(Type)) {
        word = ptx::pack_quad<Type>(value(i), value(i + 1), value(i + 2), value(i + 3));
      } else if constexpr (is_16_bit(Type)) {
        word = ptx::pack_pair<Type>(value(i), value(i + 1));
      } else {
        static_assert(Type == DType::f32);
        word = __float_as_uint(value(i));
      }
    }
  }

 private:
  static constexpr int per_element = Type == DType::e2m1x2 ? 2 : 1;
  static constexpr int per_word = 4 / size_of(Type) * per_element;
  static constexpr int word_count = Length / per_word;
  using Element = decltype(code_of<Type>());

  struct alignas(lesser(4 * word_count, 16)) Packed {
    u32 words[word_count];
  };

  static SB_INLINE bool is_vector(const Element* first, i64 stride, int length) {
    return length == Length && stride == 1 && reinterpret_cast<u64>(first) % alignof(Packed) == 0;
  }

  static constexpr int shift(int i) { return i % per_word * (32 / per_word); }
  [[nodiscard]] SB_INLINE u32 bits(int i) const { return packed_.words[i / per_word] >> shift(i); }

  Packed packed_;
};

}  // namespace samebits::ops::quantize
