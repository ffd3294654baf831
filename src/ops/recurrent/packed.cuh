// A few adjacent elements in registers, as they lie in memory.
#pragma once

#include "device/ptx/convert.cuh"

namespace samebits::ops::recurrent {

/// `Type` has 16 or 32 bits. It is loaded and stored in the widest pieces that divide its size, and must lie on a
/// multiple of those. A load doesn't wait for its data until an element is read.
template <DType Type, int Count>
struct Packed {
  static constexpr int bytes = Count * size_of(Type);
  static constexpr int per_word = 4 / size_of(Type);

  alignas(clamped(bytes & -bytes, 4, 16)) u32 words[ceil_div(bytes, 4)] = {};

  static SB_INLINE Packed load(const void* from) {
    if constexpr (bytes == 2) {
      return {{*static_cast<const u16*>(from)}};
    } else {
      return *static_cast<const Packed*>(from);
    }
  }

  SB_INLINE void store(void* to) const {
    if constexpr (bytes == 2) {
      *static_cast<u16*>(to) = static_cast<u16>(words[0]);
    } else {
      *static_cast<Packed*>(to) = *this;
    }
  }

  /// Rounds `value(0)` and so on.
  template <class Value>
  static SB_INLINE Packed of(Value value) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; i += per_word) {
      if constexpr (Type == DType::f32) packed.words[i] = bits_of(value(i));
      if constexpr (Type != DType::f32)
        packed.words[i / 2] = ptx::pack_pair<Type>(value(i), Count > 1 ? value(i + 1) : 0);
    }
    return packed;
  }

  /// From the bits `code(0)` and so on.
  template <class Code>
  static SB_INLINE Packed of_codes(Code code) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; ++i) packed.words[i / per_word] |= code(i) << i % per_word * 16;
    return packed;
  }

  [[nodiscard]] SB_INLINE u32 code(int i) const {
    return Type == DType::f32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xFFFF;
  }

  SB_INLINE float operator[](int i) const {
    if (Type == DType::bf16 && i % 2 == 1) return float_of(words[i / 2] & 0xFFFF0000);
    return ptx::widen<Type>(code(i));
  }
};

/// One BF16, FP16 or FP32 element whose type is known only at run time. Again only `value` waits for the load.
struct Scalar {
  u32 low = 0;  // it comes in halves, which are the same for a 16-bit type
  u32 high = 0;

  static SB_INLINE Scalar load(const void* data, DType type, i64 index) {
    const int wide = type == DType::f32 ? 1 : 0;
    const u16* halves = static_cast<const u16*>(data) + (index << wide);
    return {halves[0], halves[wide]};
  }

  /// 0 if there is no vector.
  static SB_INLINE Scalar load(const Vector& vector, i64 index) {
    return vector ? load(vector.data, vector.dtype, index * vector.stride) : Scalar{};
  }

  static SB_INLINE void store(void* data, DType type, i64 index, float value) {
    if (type == DType::f32) {
      static_cast<float*>(data)[index] = value;
    } else {
      const u32 pair =
          type == DType::f16 ? ptx::pack_pair<DType::f16>(value, 0) : ptx::pack_pair<DType::bf16>(value, 0);
      static_cast<u16*>(data)[index] = static_cast<u16>(pair);
    }
  }

  [[nodiscard]] SB_INLINE float value(DType type) const {
    return type == DType::f16 ? ptx::widen<DType::f16>(low) : float_of(high << 16 | (type == DType::f32 ? low : 0));
  }
};

}  // namespace samebits::ops::recurrent
