// The shared-memory and instruction descriptors of tcgen05.mma (UMMA). Wrong bits compile silently, so this is plain
// arithmetic, which a test on the host compares with CuTe's.
#pragma once

#include "device/core/layout.h"

namespace samebits::core {

/// Tensor memory (TMEM) has 128 lanes of 512 columns of 32 bits. Warp w reaches the 32 lanes from 32 (w % 4). sm_107
/// has 64 columns more, which only another kind of allocation gets.
inline constexpr int tmem_lanes = 128;
inline constexpr int tmem_columns = 512;

constexpr u32 tmem_offset(u32 lane, u32 column) { return lane << 16 | column; }

/// TMEM is allocated in powers of 2, from 32 columns up.
constexpr int allocated_columns(int columns) {
  int allocated = 32;
  while (allocated < columns) allocated *= 2;
  return allocated;
}

/// A matrix in shared memory. In units of 16 bytes: the start in bits 0-13, the leading offset in 16-29, and the stride
/// offset in 32-45. Bit 46 is the version, and 61-63 name the swizzle. Only the low word depends on the address.
struct SharedDescriptor {
  u32 low;
  u32 high;

  /// `swizzle_bytes` is 128, 64, 32, or 0 for none.
  static constexpr SharedDescriptor of(u32 address, u32 offset, u32 leading, u32 stride, u32 swizzle_bytes) {
    const u32 swizzle = swizzle_bytes == 128 ? 2 : swizzle_bytes == 64 ? 4 : swizzle_bytes == 32 ? 6 : 0;
    return {(address / 16 & 0x3fff) + (offset / 16 | leading / 16 << 16), stride / 16 | 1U << 14 | swizzle << 29};
  }

  [[nodiscard]] constexpr u64 bits() const { return u64{high} << 32 | low; }
};

/// Fails to compile if operands end at `End` in a block's layout, where a descriptor's 14 bits would wrap silently.
/// That takes more shared memory than Blackwell has, but sm_107 can have it. A layout starts after one reserved KiB.
template <int End, int Reach = (16 << 14) - 1024>
constexpr bool descriptors_reach() {
  static_assert(End <= Reach, "an operand in shared memory lies beyond a descriptor's reach");
  return true;
}

/// The operand for MMA step `step` of the tile at `address`, whose rows run along K.
template <TileShape Shape>
constexpr SharedDescriptor k_major(u32 address, int step) {
  constexpr u32 width = Shape.panel_row_bytes();
  return SharedDescriptor::of(address, offset_in<Shape>(0, step * mma_step_bytes), 16, 8 * width, width);
}

/// The same for a transposed tile, whose columns run along K. Its type is a 16-bit or an FP8 one.
template <TileShape Shape>
constexpr SharedDescriptor mn_major(u32 address, int step) {
  constexpr u32 width = Shape.panel_row_bytes();
  return SharedDescriptor::of(address, offset_in<Shape>(step * mma_step_bytes / size_of(Shape.dtype), 0),
                              Shape.panels() > 1 ? Shape.panel_bytes() : 0, 8 * width, width);
}

/// One-byte block scales reach TMEM in tiles of 128 rows by 4 scales, which take 4 columns there.
inline constexpr int scale_tile_rows = 128;
inline constexpr int scale_tile_bytes = 4 * scale_tile_rows;
inline constexpr int scale_tile_columns = 4;

/// Where the word with a row's 4 scales lies in its tile.
constexpr u32 scale_word_offset(u32 row) { return row % 32 * 16 + row / 32 * 4; }

/// The tile at `address`, as the source of a copy to TMEM. It is 16 bytes wide, so only its stride counts.
constexpr SharedDescriptor scale_tile(u32 address) { return SharedDescriptor::of(address, 0, 16, 128, 0); }

/// The instruction's `.kind`. The last three apply block scales.
enum class MmaKind : u8 { f16, f8, mxf8, mxf4, nvf4 };

/// d[m × n] (+)= a[m × K] · b[n × K]ᵀ in FP32, where K is one step of 32 bytes, or two. With m = 256 a CTA pair does it
/// (2-SM MMA): each holds 128 rows of `a` and of `d`, and half of the rows of `b`.
struct Mma {
  MmaKind kind;
  DType a;
  DType b;
  int m;
  int n;
  bool a_transposed = false;  // MN-major
  bool b_transposed = false;
  bool double_k = false;  // it needs `Architecture::double_k`, and FP8 or FP4

  /// The steps that one instruction takes. Its operands and scales are named by those of its first.
  SB_CONSTEVAL int steps() const { return double_k ? 2 : 1; }
  SB_CONSTEVAL bool paired() const { return m == 256; }
  SB_CONSTEVAL bool scaled() const { return kind >= MmaKind::mxf8; }

  /// Scales that one step takes from each row.
  SB_CONSTEVAL int step_scales() const {
    return kind == MmaKind::nvf4 ? 4 : kind == MmaKind::mxf4 ? 2 : kind == MmaKind::mxf8 ? 1 : 0;
  }

  SB_CONSTEVAL bool valid() const {
    const bool fp4 = a == DType::e2m1x2 && b == a && !a_transposed && !b_transposed;
    const bool types = kind == MmaKind::f16    ? (a == DType::bf16 || a == DType::f16) && b == a && !double_k
                       : kind <= MmaKind::mxf8 ? is_fp8(a) && is_fp8(b)
                                               : fp4;
    const int n_step = paired() ? 32 : 16;
    return types && (m == 128 || paired()) && n >= n_step && n <= 256 && n % n_step == 0;
  }

  /// The instruction descriptor, for scales that start at the first byte of their words.
  SB_CONSTEVAL u32 descriptor() const {
    const auto code = [](DType type) { return type == DType::f16 || type == DType::e4m3 ? 0U : 1U; };
    const int double_k_bit = !scaled() ? 29 : kind == MmaKind::mxf8 ? 31 : 3;
    const u32 shape = code(a) << 7 | code(b) << 10 | u32{a_transposed} << 15 | u32{b_transposed} << 16 |
                      static_cast<u32>(n) / 8 << 17 | static_cast<u32>(m) / 16 << 24 | u32{double_k} << double_k_bit;
    if (!scaled()) return shape | 1U << 4;  // FP32 sums
    return shape | u32{kind != MmaKind::nvf4} << 23;
  }
};

/// The instruction descriptor of a step whose scales start at byte `a_scale` and `b_scale` of their words.
template <Mma Op>
constexpr u32 instruction_descriptor(u32 a_scale, u32 b_scale) {
  return Op.scaled() ? Op.descriptor() | b_scale << 4 | a_scale << 29 : Op.descriptor();
}

}  // namespace samebits::core
