#pragma once

#include "device/ptx/convert.cuh"
#include "ops/quantize/config.h"

namespace samebits::ops::quantize {

/// A value of the unsigned type that is as wide as `Type`.
template <DType Type>
constexpr auto code_of() {
  if constexpr (is_fp8(Type)) return u8{};
  if constexpr (is_16_bit(Type)) return u16{};
  if constexpr (Type == DType::f32) return u32{};
}

/// A run's elements in registers, packed as in memory. A whole, dense and aligned run moves in vectors, and any other
/// element by element.
template <DType Type>
class PackedRun {
 public:
  /// Elements past `length` repeat the last one, so that no load needs a branch.
  SB_INLINE void load(const void* tensor, i64 offset, i64 stride, int length) {
    const Element* first = static_cast<const Element*>(tensor) + offset;
    if (is_vector(first, stride, length)) {
      packed_ = *reinterpret_cast<const Packed*>(first);
      return;
    }
    packed_ = {};
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      packed_.words[i / per_word] |= u32{first[lesser(i, length - 1) * stride]} << shift(i);
    }
  }

  SB_INLINE void store(void* tensor, i64 offset, i64 stride, int length) const {
    Element* first = static_cast<Element*>(tensor) + offset;
    if (is_vector(first, stride, length)) {
      *reinterpret_cast<Packed*>(first) = packed_;
      return;
    }
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      if (i < length) first[i * stride] = static_cast<Element>(bits(i));
    }
  }

  SB_INLINE float operator[](int i) const { return ptx::widen<Type>(bits(i)); }

  /// Sets element i to `value(i)`, rounded.
  template <class Value>
  SB_INLINE void fill(Value value) {
#pragma unroll
    for (int i = 0; i < run_length; i += per_word) {
      if constexpr (is_fp8(Type)) {
        packed_.words[i / per_word] = ptx::pack_quad<Type>(value(i), value(i + 1), value(i + 2), value(i + 3));
      } else {
        static_assert(Type == DType::f32);
        packed_.words[i] = __float_as_uint(value(i));
      }
    }
  }

 private:
  static constexpr int bytes = size_of(Type);
  static constexpr int per_word = 4 / bytes;
  using Element = decltype(code_of<Type>());

  struct alignas(lesser(run_length* bytes, 16)) Packed {
    u32 words[run_length / per_word];
  };

  static SB_INLINE bool is_vector(const Element* first, i64 stride, int length) {
    return length == run_length && stride == 1 && reinterpret_cast<u64>(first) % alignof(Packed) == 0;
  }

  static constexpr int shift(int i) { return i % per_word * bytes * 8; }
  [[nodiscard]] SB_INLINE u32 bits(int i) const { return packed_.words[i / per_word] >> shift(i); }

  Packed packed_;
};

}  // namespace samebits::ops::quantize
