// Element types. Kernels include this file too, so it includes nothing.
#pragma once

namespace samebits {

enum class DType : unsigned char { bf16, f16, f32, e4m3, e5m2, i32, i64 };

/// Bytes in one element.
constexpr int size_of(DType type) {
  switch (type) {
    case DType::e4m3:
    case DType::e5m2: return 1;
    case DType::bf16:
    case DType::f16: return 2;
    case DType::f32:
    case DType::i32: return 4;
    case DType::i64: return 8;
  }
  return 0;
}

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }
constexpr bool is_16_bit(DType type) { return type == DType::bf16 || type == DType::f16; }

/// The enumerator's own spelling, such as "bf16".
constexpr const char* name_of(DType type) {
  switch (type) {
    case DType::bf16: return "bf16";
    case DType::f16: return "f16";
    case DType::f32: return "f32";
    case DType::e4m3: return "e4m3";
    case DType::e5m2: return "e5m2";
    case DType::i32: return "i32";
    case DType::i64: return "i64";
  }
  return "unknown";
}

}  // namespace samebits
