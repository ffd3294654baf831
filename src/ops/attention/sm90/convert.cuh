// Turns FP8 keys and values, as they lie in memory, into the stages that the tensor core takes.
#pragma once

#include "device/ptx/convert.cuh"
#include "device/ptx/shared.cuh"
#include "ops/attention/common/scheduler.cuh"
#include "ops/attention/sm90/rings.cuh"

namespace samebits::ops::attention::sm90 {

/// Widens 32 keys to the stage's 16-bit type. Each lane takes one.
template <core::TileShape From, core::TileShape To>
SB_INLINE void widen_keys(u32 from, u32 to, int first_key) {
  const u32 key = first_key + core::lane_index();
  constexpr int batch = 4;  // loads in flight
#pragma unroll
  for (int first = 0; first < From.columns; first += 16 * batch) {
    u32 bytes[batch][4];
#pragma unroll
    for (int i = 0; i < batch; ++i) ptx::load_u32x4(from + core::offset_in<From>(key, first + 16 * i), bytes[i]);
#pragma unroll
    for (int i = 0; i < 2 * batch; ++i) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = ptx::widen_pair<From.dtype, To.dtype>(bytes[i / 2][i % 2 * 2 + j / 2] >> j % 2 * 16);
      }
      ptx::store_u32x4(to + core::offset_in<To>(key, 2 * first + 16 * i), pairs);
    }
  }
}

/// Transposes 32 keys, into the order of transpose.cuh. `ldmatrix.trans` gives lane 4g + c the columns 2g and 2g + 1 of
/// keys 2c and 2c + 1. Two such words hold each column's keys 2c, 2c + 1, 2c + 8 and 2c + 9.
template <core::TileShape From, core::TileShape To>
SB_INLINE void transpose_keys(u32 from, u32 to, int first_key) {
  const u32 lane = core::lane_index();
  // Eight even columns would share half of the banks, so the last four swap with their odd neighbours.
  const u32 first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const u32 second_bytes = first_bytes ^ 0x1111;
  const u32 origin = to + core::offset_in<To>(lane % 8 * 2 + (lane / 8 + lane % 8 / 4) % 2, first_key + lane / 16 * 16);
  constexpr int batch = 4;  // loads in flight
#pragma unroll
  for (int first = 0; first < From.columns; first += 16 * batch) {
    u32 keys[batch][4];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      ptx::ldmatrix_trans(from + core::offset_in<From>(first_key + lane, first + 16 * i), keys[i]);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const u32(&words)[4] = keys[i];
      const u32 columns[4] = {
          __byte_perm(words[0], words[1], first_bytes), __byte_perm(words[0], words[1], second_bytes),
          __byte_perm(words[2], words[3], first_bytes), __byte_perm(words[2], words[3], second_bytes)};
      ptx::stmatrix(origin + (first + 16 * i) * To.row_bytes(), columns);
    }
  }
}

/// One of the warps that empty the `raw` ring. They share each stage's keys.
template <Config C>
class Converter {
 public:
  SB_INLINE Converter(u32 shared, int warp, int warps) : rings_(shared), warp_(warp), warps_(warps) {}

  SB_INLINE void run() {
#pragma unroll 1
    for (;; rings_.work.release()) {
      const Work& work = rings_.work.receive();
      if (work.q_batch < 0) break;
      const auto convert_k = [&](int /*tile*/) {
        if constexpr (C.widens()) convert<C.stored_k(), C.k_stage()>(rings_.k, C.k_parts());
      };
      for_each_tile<C>(work.tiles, convert_k,
                       [&](int /*tile*/) { convert<C.stored_v(), C.v_stage()>(rings_.v, C.v_parts()); });
    }
  }

 private:
  template <core::TileShape From, core::TileShape To, class Ring>
  SB_INLINE void convert(Ring& ring, int parts) {
#pragma unroll 1
    for (int part = 0; part < parts; ++part, ring.advance()) {
      ring.wait_until_empty();
      rings_.raw.wait_until_full();
#pragma unroll 1
      for (int key = warp_ * core::warp_threads; key < key_tile; key += warps_ * core::warp_threads) {
        if constexpr (C.widens()) widen_keys<From, To>(rings_.raw.address(), ring.address(), key);
        if constexpr (!C.widens()) transpose_keys<From, To>(rings_.raw.address(), ring.address(), key);
      }
      ptx::fence_async_proxy();
      ring.publish();
      rings_.raw.release_and_advance();
    }
  }

  Rings<C> rings_;
  int warp_;
  int warps_;
};

}  // namespace samebits::ops::attention::sm90
