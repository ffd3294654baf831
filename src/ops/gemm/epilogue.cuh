// From a warp's finished sums to its rows of the output: scales, bias, activation, residual.
#pragma once

#include "common/activate.h"
#include "device/core/store.cuh"
#include "ops/gemm/config.h"

namespace samebits::ops::gemm {

/// One tile's epilogue. It is made before the main loop, which hides the latency of what it fetches.
template <Config C>
class Epilogue {
 public:
  using Sums = float[C.block_n / 2];

  SB_INLINE Epilogue(const Params& p, TileIndex tile, int warp) : p_(p), tile_(tile), warp_(warp) {
    // Each thread of the warpgroup fetches a share of the columns' values.
#pragma unroll
    for (int i = 0; i < share; ++i) {
      const bool up = place(i) >= C.out_columns();
      const int column = first_column() + place(i) - (up ? C.out_columns() : 0);
      const bool inside = place(i) < C.block_n && column < p.out_view.shape[3];
      // Adding −0 changes nothing, not even a zero's sign.
      bias_[i] = p.bias && inside ? core::read_float(C.gated() && up ? p.up_bias : p.bias, column) : -0.0F;
      if constexpr (C.row_scales) {
        column_scale_[i] =
            inside ? (C.gated() && up ? p.up_scale : p.b_scale).for_sum(tile.outer, tile.inner, column) : 0;
      }
    }
    if constexpr (C.row_scales) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        row_scale_[half] = p.a_scale.for_sum(tile.outer, tile.inner, lesser<i64>(row(half), p.out_view.shape[2] - 1));
      }
    }
  }

  /// `tensor_scale` is all there is, unless there are row scales.
  SB_INLINE void finish(Sums& sums, float tensor_scale, u32 shared) const {
    if (C.row_scales || p_.bias) {
      apply_columns(sums, tensor_scale, shared);
    } else if (tensor_scale != 1.0F) {
#pragma unroll
      for (float& sum : sums) sum *= tensor_scale;
    }

    Outputs outputs;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (C.activation == ActivationKind::none) {
        outputs[i] = sums[i];
      } else if constexpr (C.gated()) {
        outputs[i] = activate<C.activation>(p_.activation, sums[i], sums[count + i]);
      } else {
        outputs[i] = activate<C.activation>(p_.activation, sums[i]);
      }
    }
    if constexpr (C.has_residual) add_residual(outputs);
    store(outputs, shared);
  }

 private:
  static constexpr int count = C.out_columns() / 2;
  using Outputs = float[count];
  static constexpr int share = ceil_div<int>(C.block_n, core::warpgroup_threads);

  static SB_INLINE int place(int i) {
    return i * core::warpgroup_threads + static_cast<int>(threadIdx.x % core::warpgroup_threads);
  }
  [[nodiscard]] SB_INLINE int first_row() const { return tile_.m * C.block_m + warp_ * core::warp_rows; }
  [[nodiscard]] SB_INLINE int row(int half) const { return first_row() + core::lane_index() / 4 + 8 * half; }
  [[nodiscard]] SB_INLINE int first_column() const { return tile_.n * C.out_columns(); }
  [[nodiscard]] SB_INLINE int columns_left() const { return static_cast<int>(p_.out_view.shape[3]) - first_column(); }
  [[nodiscard]] SB_INLINE i64 offset(const View4& view, int half) const {
    return tile_.outer * view.stride[0] + tile_.inner * view.stride[1] + row(half) * view.stride[2] + first_column();
  }

  /// sums = sums · scale + bias, with one rounding. The columns' values go around through shared memory.
  SB_INLINE void apply_columns(Sums& sums, float tensor_scale, u32 shared) const {
    const int warpgroup = warp_ / core::warpgroup_warps;
    const u32 biases = shared + C.columns_offset() + warpgroup * C.columns_bytes();
    const u32 scales = biases + 4 * C.block_n;
    ptx::barrier_sync(1 + warpgroup, core::warpgroup_threads);  // every warp has read the last tile's
#pragma unroll
    for (int i = 0; i < share; ++i) {
      if (place(i) >= C.block_n) continue;
      ptx::store_f32(biases + 4 * place(i), bias_[i]);
      if constexpr (C.row_scales) ptx::store_f32(scales + 4 * place(i), column_scale_[i]);
    }
    ptx::barrier_sync(1 + warpgroup, core::warpgroup_threads);
#pragma unroll
    for (int j = 0; j < C.block_n / 8; ++j) {
      float bias[2];
      float column_scale[2];
      ptx::load_f32x2(biases + 32 * j + core::lane_index() % 4 * 8, bias);
      if constexpr (C.row_scales) ptx::load_f32x2(scales + 32 * j + core::lane_index() % 4 * 8, column_scale);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = C.row_scales ? p_.alpha * row_scale_[i / 2] * column_scale[i % 2] : tensor_scale;
        sums[4 * j + i] = __fmaf_rn(sums[4 * j + i], scale, bias[i % 2]);
      }
    }
  }

  SB_INLINE void add_residual(Outputs& outputs) const {
    constexpr int bytes = size_of(C.residual);
    const int first = core::lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int columns = row(half) < p_.out_view.shape[2] ? columns_left() - first : 0;
      const u8* from = static_cast<const u8*>(p_.residual.data) + (offset(p_.residual, half) + first) * bytes;
#pragma unroll
      for (int j = 0; j < count / 4; ++j, from += i64{8} * bytes) {
        u32 bits[2] = {};
        if constexpr (C.aligned && bytes == 2) {
          if (8 * j < columns) bits[0] = *reinterpret_cast<const u32*>(from);
          bits[1] = bits[0] >> 16;
        } else {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (8 * j + i >= columns) continue;
            bits[i] = bytes == 2 ? reinterpret_cast<const u16*>(from)[i] : reinterpret_cast<const u32*>(from)[i];
          }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) outputs[4 * j + 2 * half + i] += ptx::widen<C.residual>(bits[i]);
      }
    }
  }

  SB_INLINE void store(const Outputs& outputs, u32 shared) const {
    if constexpr (C.aligned) {
      core::store_by_tma<C.out_rows(), C.warp_staging_bytes()>(
          outputs, shared + C.staging_offset() + warp_ * C.warp_staging_bytes(), p_.out,
          {tile_.outer, tile_.inner, first_row(), first_column()});
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (row(half) >= p_.out_view.shape[2]) continue;
        core::store_row<C.out>(outputs, half, p_.out_view.data, offset(p_.out_view, half), columns_left());
      }
    }
  }

  const Params& p_;
  TileIndex tile_;
  int warp_;
  float bias_[share];
  float column_scale_[share];
  float row_scale_[2];
};

}  // namespace samebits::ops::gemm
