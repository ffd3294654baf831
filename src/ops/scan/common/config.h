// The kernels of the built-in operators.
#pragma once

#include "ops/scan/common/block.h"
#include "samebits/scan_op.h"

namespace samebits::ops::scan {

constexpr bool is_float(DType type) { return is_16_bit(type) || type == DType::f32 || type == DType::f64; }

constexpr bool is_signed_integer(DType type) {
  return type == DType::int8 || type == DType::int16 || type == DType::i32 || type == DType::i64;
}

/// Narrow integers wrap to the same bits whether they are cut at each step or at the end.
constexpr DType accumulator_of(DType out) {
  if (size_of(out) >= 4) return out;
  return is_float(out) ? DType::f32 : DType::i32;
}

struct Arithmetic {
  DType x = DType::f32;
  DType out = DType::f32;
  ScanOp op = ScanOp::sum;

  SB_FIELDS(x, out, op);
};

struct Config {
  Arithmetic arithmetic;
  Tiling tiling = Tiling::chained;
  bool backward = false;  // positions run toward lower addresses, in shared memory as in `x`
  bool keyed = false;
  bool portable = false;  // no bulk copies, and at most `portable_shared_kib`

  SB_KERNEL(scan::scan_tiles, "ops/scan/gpu/scan.cuh", arithmetic, tiling, backward, keyed, portable);

  /// What is done to a tile in shared memory. A portable block has no room for a stage of 4-byte inputs beside one of
  /// 8-byte results, so it widens such inputs on their way in.
  SB_CONSTEVAL Arithmetic on_stage() const {
    const bool widens = portable && size_of(arithmetic.x) == 4 && size_of(arithmetic.out) == 8;
    return {widens ? arithmetic.out : arithmetic.x, arithmetic.out, arithmetic.op};
  }

  /// A keyed value has a flag beside its accumulator.
  SB_CONSTEVAL SharedLayout shared() const {
    const int value_size = size_of(accumulator_of(arithmetic.out)) * (keyed ? 2 : 1);
    return {size_of(on_stage().x), size_of(arithmetic.out), value_size, portable};
  }
};

/// Clears the tile states, and finds the segment at the start of each window.
struct PrepareConfig {
  bool segments = false;

  SB_KERNEL(scan::scan_prepare, "ops/scan/gpu/scan.cuh", segments);
};

/// Scans along an outer axis: the lanes of a warp take neighbouring rows, and up to a bundle of warps share each row.
struct ColumnsConfig {
  Arithmetic arithmetic;
  bool totals_only = false;

  SB_KERNEL(scan::scan_columns, "ops/scan/gpu/columns.cuh", arithmetic, totals_only);
};

inline constexpr int columns_threads = inner_radix * core::warp_threads;

/// A task is a band of neighbouring rows, and a stretch of their bundles.
struct ColumnsParams {
  Params scan;
  int team = 1;     // threads that share a row: a power of two
  int bundles = 1;  // in a row
  int stretch = 1;  // bundles in a task
  u32 bands = 1;
  u32 tasks = 1;
  void* totals = nullptr;  // [bundles, rows], if a row has several tasks
};

}  // namespace samebits::ops::scan
