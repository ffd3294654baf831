// Cuts some rows of an operand into the panels along K that the CPU's tensor core multiplies.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>

#include "common/blocks.h"
#include "cpu/formats.h"
#include "cpu/tensor_core.h"
#include "ops/gemm/problem.h"

namespace samebits::ops::gemm {

/// What each byte of elements dequantizes to under each one-byte scale: one 16-bit code, or two for FP4.
template <DType element, DType scale, DType to>
struct DequantizeTable {
  static constexpr bool pairs = element == DType::e2m1x2;
  std::array<std::array<std::conditional_t<pairs, u32, u16>, 256>, 256> codes;

  DequantizeTable() {
    for (u32 scale_code = 0; scale_code < 256; ++scale_code) {
      const float factor = cpu::widen(scale, scale_code);
      const auto scaled = [&](u32 code) { return cpu::encode(to, cpu::widen(element, code) * factor); };
      for (u32 byte = 0; byte < 256; ++byte) {
        codes[scale_code][byte] = pairs ? scaled(byte & 0xF) | scaled(byte >> 4) << 16 : scaled(byte);
      }
    }
  }
};

class PanelReader {
 public:
  struct Rows {
    i64 outer;
    i64 inner;
    i64 first;
    int count;
    int padded;  // with rows of zeros
  };

  /// The panels have the type `to`, which is the elements' own, or the 16-bit one that they are dequantized to.
  PanelReader(const Matrices& matrices, DType to, const Rows& rows)
      : view_(matrices.elements), blocks_(matrices.blocks), to_(to), rows_(rows) {}

  /// The values from `k` on: in place if they are dense and all there, else a copy that is padded with zeros.
  cpu::Panel read(i64 k, int depth) {
    const i64 size = size_of(view_.dtype);
    const i64 column = k / packing(blocks_.format);
    const i64 offset = rows_.outer * view_.stride[0] + rows_.inner * view_.stride[1] + rows_.first * view_.stride[2];
    const Source from = {.first = static_cast<const u8*>(view_.data) + (offset + column * view_.stride[3]) * size,
                         .row_bytes = rows_.count > 1 ? view_.stride[2] * size : 0,
                         .step = view_.shape[3] > 1 ? view_.stride[3] * size : 0,
                         .count = lesser<i64>(depth / packing(blocks_.format), view_.shape[3] - column)};
    const bool whole = from.count * packing(blocks_.format) == depth && rows_.count == rows_.padded;
    if (whole && view_.stride[3] == 1 && to_ == view_.dtype) return {from.first, from.row_bytes, to_, rows_.count};

    if (!whole) std::memset(copy_, 0, rows_.padded * sizeof copy_[0]);
    if (to_ == view_.dtype) {
      size == 1 ? gather<1>(from) : gather<2>(from);
    } else {
      to_ == DType::f16 ? dequantize_to<DType::f16>(from, k) : dequantize_to<DType::bf16>(from, k);
    }
    return {copy_[0], sizeof copy_[0], to_, rows_.padded};
  }

 private:
  struct Source {
    const u8* first;
    i64 row_bytes;
    i64 step;
    i64 count;  // of elements in a row
  };

  template <i64 size>
  void gather(const Source& from) {
    const auto [first, row_bytes, step, count] = from;
    const int rows = rows_.count;
    for (i64 k = 0; k < count; ++k) {
      // In a transposed operand each k is a cache line of its own, and far from the last.
      const u8* ahead = first + lesser(k + 16, count - 1) * step;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + (rows - 1) * row_bytes);
#pragma GCC unroll 8
      for (int row = 0; row < rows; ++row) std::memcpy(&copy_[row][k * size], first + row * row_bytes + k * step, size);
    }
  }

  template <DType to>
  void dequantize_to(const Source& from, i64 k) {
    using enum DType;
    if (blocks_.format == Format::nvfp4) return dequantize<e2m1x2, e4m3, to>(from, k);
    if (blocks_.format == Format::mxfp4) return dequantize<e2m1x2, e8m0, to>(from, k);
    view_.dtype == e4m3 ? dequantize<e4m3, e8m0, to>(from, k) : dequantize<e5m2, e8m0, to>(from, k);
  }

  /// FP8 without one-byte scales dequantizes as MXFP8 does under a scale of 1.
  template <DType element, DType scale, DType to>
  void dequantize(const Source& from, i64 k) {
    static const DequantizeTable<element, scale, to> table;
    constexpr i64 block_values = block_length(scale == DType::e4m3 ? Format::nvfp4 : Format::mxfp8);
    constexpr i64 block_bytes = table.pairs ? block_values / 2 : block_values;
    const auto [first, row_bytes, step, count] = from;
    const auto* scales = scales_elements(blocks_.format) ? static_cast<const u8*>(blocks_.data) : nullptr;
    const i64 scale_step = blocks_.stride[3];
    for (int row = 0; row < rows_.count; ++row) {
      const u8* bytes = first + row * row_bytes;
      for (i64 line = 0; line < count; line += 64) __builtin_prefetch(bytes + (2 * count + line) * step);
      i64 at = blocks_.offset(rows_.outer, rows_.inner, rows_.first + row) + k / block_values * scale_step;
      for (i64 start = 0; start < count; start += block_bytes, at += scale_step) {
        const auto& codes = table.codes[scales != nullptr ? scales[at] : e8m0_code(1)];
        u8* dequantized = &copy_[row][start * i64{sizeof codes[0]}];
        if (step == 1 && start + block_bytes <= count) {  // the same, with constants for the compiler
          look_up(codes, bytes + start, 1, block_bytes, dequantized);
        } else {
          look_up(codes, bytes + start * step, step, lesser(block_bytes, count - start), dequantized);
        }
      }
    }
  }

  template <class Code>
  [[gnu::always_inline]] static void look_up(const std::array<Code, 256>& codes, const u8* bytes, i64 step, i64 count,
                                             u8* dequantized) {
#pragma GCC unroll 32
    for (i64 i = 0; i < count; ++i)
      std::memcpy(dequantized + i * i64{sizeof(Code)}, &codes[bytes[i * step]], sizeof(Code));
  }

  const View4& view_;
  const BlockScales& blocks_;
  DType to_;
  Rows rows_;
  u8 copy_[cpu::panel_rows][2 * cpu::panel_depth];
};

}  // namespace samebits::ops::gemm
