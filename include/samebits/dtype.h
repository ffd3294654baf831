// Element types and formats. Kernels include this file too, so it includes nothing.
#pragma once

namespace samebits {

enum class DType : unsigned char {
  bf16,
  f16,
  f32,
  e4m3,
  e5m2,
  i32,
  i64,
  e8m0,     ///< a scale of 2^(byte − 127); 255 is NaN
  e2m1x2,   ///< two FP4 values in a byte, the first in the low bits
  uint8,    ///< stands for either of those two, as in most checkpoints
  boolean,  ///< a byte that is 0 or 1
  f64,      ///< only `scan` takes this type and those after it
  int8,
  int16,
  uint16,
  uint32,
  uint64,
};

/// Bytes in one element.
constexpr int size_of(DType type) {
  switch (type) {
    case DType::e4m3:
    case DType::e5m2:
    case DType::e8m0:
    case DType::e2m1x2:
    case DType::int8:
    case DType::boolean:
    case DType::uint8: return 1;
    case DType::int16:
    case DType::uint16:
    case DType::bf16:
    case DType::f16: return 2;
    case DType::f32:
    case DType::uint32:
    case DType::i32: return 4;
    case DType::f64:
    case DType::uint64:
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
    case DType::e8m0: return "e8m0";
    case DType::e2m1x2: return "e2m1x2";
    case DType::uint8: return "uint8";
    case DType::f64: return "f64";
    case DType::int8: return "int8";
    case DType::int16: return "int16";
    case DType::uint16: return "uint16";
    case DType::uint32: return "uint32";
    case DType::uint64: return "uint64";
    case DType::boolean: return "boolean";
  }
  return "unknown";
}

/// How elements and scales make values: value = element × scale.
///
/// From `fp8_row` on, a scale serves a block of values along one axis. The scales have the values' shape, but for that
/// axis, where they count the blocks. The last block may be partial.
enum class Format : unsigned char {
  plain,        ///< no scale
  fp8_tensor,   ///< E4M3 or E5M2 elements and one FP32 scale
  fp8_row,      ///< FP8, and an FP32 scale for the whole axis
  fp8_1x128,    ///< FP8, and an FP32 scale for every 128
  fp8_128x128,  ///< FP8, and an FP32 scale for every 128 × 128 of the last two axes
  mxfp8,        ///< FP8, and an E8M0 scale for every 32
  mxfp4,        ///< FP4 in pairs along the axis, and an E8M0 scale for every 32
  nvfp4,        ///< FP4 in pairs along the axis, an E4M3 scale for every 16, and one FP32 that multiplies them all
};

constexpr bool is_fp4(Format format) { return format == Format::mxfp4 || format == Format::nvfp4; }
constexpr bool is_block_scaled(Format format) { return format >= Format::fp8_row && format <= Format::nvfp4; }

/// The enumerator's own spelling, such as "mxfp8".
constexpr const char* name_of(Format format) {
  switch (format) {
    case Format::plain: return "plain";
    case Format::fp8_tensor: return "fp8_tensor";
    case Format::fp8_row: return "fp8_row";
    case Format::fp8_1x128: return "fp8_1x128";
    case Format::fp8_128x128: return "fp8_128x128";
    case Format::mxfp8: return "mxfp8";
    case Format::mxfp4: return "mxfp4";
    case Format::nvfp4: return "nvfp4";
  }
  return "unknown";
}

}  // namespace samebits
