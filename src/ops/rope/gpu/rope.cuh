// The kernel of `rope`. A block works out one token's sines and cosines once, and then takes that token's heads in
// rounds, loading the next round while it rotates this one. A lane loads its channels' partners itself, from L1, which
// serves every pairing and head dimension with one body.
#pragma once

#include "device/core/roles.cuh"
#include "device/core/store.cuh"
#include "device/ptx/narrow.cuh"
#include "ops/quantize/spec.h"
#include "ops/rope/gpu/run.cuh"

namespace samebits::ops::rope {

/// More blocks than any GPU has SMs. Later ones find the parameters cached.
inline constexpr u32 first_wave = 256;

struct Tables {
  alignas(16) float cos[max_dim / 2];
  alignas(16) float sin[max_dim / 2];
  alignas(16) float weights[2][max_dim];  // of q's norm and k's, with the offset
};

/// One lane's work on the heads of one token.
template <Config C>
class Lane {
 public:
  struct Head {
    int part;  // 3 if there is no such head
    int index;
    Run<C> own;
    Run<C> partners;  // unless they are among its own
  };

  SB_INLINE Lane(const Params& params, int token)
      : p_(params.problem), row_(params.columns.quotient(token)), column_(params.columns.remainder(token)) {
    const i64 slot = p_.has_cache() ? p_.slots.at(row_, column_) : -1;
    has_slot_ = slot >= 0 && slot < p_.slot_count;
    page_ = params.page.quotient(static_cast<int>(slot));
    page_row_ = static_cast<int>(static_cast<u32>(slot) - static_cast<u32>(page_) * params.page.value());
  }

  [[nodiscard]] SB_INLINE u64 position() const { return static_cast<u64>(p_.positions.at(row_, column_)); }

  SB_INLINE void read(const Tables& tables) {
#pragma unroll
    for (int i = 0; i < run; ++i) {
      const Pairing with = pairing(i);
      cos_[i] = turns(i) ? tables.cos[with.pair] : 0;
      sin_[i] = !turns(i) ? 0 : with.is_first ? -tables.sin[with.pair] : tables.sin[with.pair];
    }
  }

  [[nodiscard]] SB_INLINE Head load(int head, int end) const {
    if (head >= end) return {3, 0, {}, {}};
    const int part = head < p_.parts[1].first ? 0 : head < p_.parts[2].first ? 1 : 2;
    const View4& in = p_.parts[part].in;
    Head loaded = {part, head - p_.parts[part].first, {}, {}};
    const u16* from = static_cast<const u16*>(in.data) + head_offset(in, row_, column_, loaded.index);
    loaded.own = Run<C>::load(from, ptx::narrow(in.shape[3]), [](int i) { return first() + i; });
    if (!C.interleaved && part < 2) {
      loaded.partners = Run<C>::load(from, max_dim, [&](int i) { return turns(i) ? pairing(i).partner : max_dim; });
    }
    return loaded;
  }

  SB_INLINE void finish(Head head, const Tables& tables) const {
    if constexpr (C.normalizes) normalize(head, tables);
    if (head.part == 3) return;
    if (head.part < 2) {
      head.own = Run<C>::of([&](int i) {
        const float partner = C.interleaved ? head.own[i ^ 1] : head.partners[i];
        return turns(i) ? rotated(head.own[i], partner, cos_[i], sin_[i]) : head.own[i];
      });
    }
    store(head);
  }

 private:
  static SB_INLINE int first() { return first_channel<C>(); }
  [[nodiscard]] SB_INLINE bool turns(int i) const { return channel_turns<C>(p_, i); }
  [[nodiscard]] SB_INLINE Pairing pairing(int i) const { return channel_pairing<C>(p_, i); }

  /// As `rms_norm` would, whose sum is a balanced tree. Every lane of the warp takes part.
  SB_INLINE void normalize(Head& head, const Tables& tables) const {
    const auto pair = [&](int i) { return head.own[i] * head.own[i] + head.own[i + 1] * head.own[i + 1]; };
    float sum = (pair(0) + pair(2)) + (pair(4) + pair(6));
#pragma unroll
    for (int step = 1; step < C.lanes; step *= 2) sum += __shfl_xor_sync(core::all_lanes, sum, step);
    if (head.part >= 2) return;

    const float scale = rows::inverse_rms(sum, ptx::narrow(p_.parts[0].in.shape[3]), p_.eps);
    const float* weights = tables.weights[head.part];
    head.own = Run<C>::of([&](int i) { return head.own[i] * scale * weights[first() + i]; });
    if (C.interleaved || !turns(0)) return;
    head.partners =
        Run<C>::of([&](int i) { return turns(i) ? head.partners[i] * scale * weights[pairing(i).partner] : 0; });
  }

  SB_INLINE void store(const Head& head) const {
    const Heads& part = p_.parts[head.part];
    if (part.cached && !has_slot_) return;
    const i64 offset =
        head_offset(part.out, part.cached ? page_ : row_, part.cached ? page_row_ : column_, head.index) + first();
    const int count = ptx::narrow(part.in.shape[3]) - first();
    if constexpr (is_fp8(C.cache)) {
      if (part.cached) {
        const float scale = part.scale.f32_or(head.index, 1);
        const auto value = [&](int i) { return quantize::rescaled(head.own[i], scale, C.cache); };
        const u32 words[] = {ptx::pack_quad<C.cache>(value(0), value(1), value(2), value(3)),
                             ptx::pack_quad<C.cache>(value(4), value(5), value(6), value(7))};
        return store_run<C.aligned>(static_cast<u8*>(part.out.data) + offset, words, count);
      }
    }
    store_run<C.aligned>(static_cast<u16*>(part.out.data) + offset, head.own.words, count);
  }

  const Problem& p_;
  int row_;
  int column_;
  int page_;
  int page_row_;
  bool has_slot_;
  float cos_[run];
  float sin_[run];  // negated for the first of a pair
};

/// Thread i has pair i.
SB_INLINE void fill_rotations(Tables& tables, const Problem& p, u64 phase) {
  if (static_cast<int>(threadIdx.x) >= p.rotary_dim / 2) return;
  const Rotation rotation = rotation_by(phase, p.frequencies.magnitude);
  tables.cos[threadIdx.x] = rotation.cos;
  tables.sin[threadIdx.x] = rotation.sin;
}

/// Both loads are issued before either is needed.
template <Config C>
SB_INLINE void fill_weights(Tables& tables, const Problem& p) {
  constexpr int each = ceil_div(C.lanes * run, threads);
  float weights[2][each];
#pragma unroll
  for (int i = 0; i < 2 * each; ++i) {
    const int channel = i / 2 * threads + static_cast<int>(threadIdx.x);
    weights[i % 2][i / 2] = channel < p.parts[0].in.shape[3] ? core::read_float(p.parts[i % 2].weight, channel) : 0;
  }
#pragma unroll
  for (int i = 0; i < 2 * each; ++i) {
    tables.weights[i % 2][i / 2 * threads + threadIdx.x] = weights[i % 2][i / 2] + p.weight_offset;
  }
}

/// A short launch would otherwise miss the constant cache once for each line of its parameters, one after the other.
/// This takes those misses while the previous kernel still runs. The store keeps the loads before the wait for it.
SB_INLINE void warm_parameters(const Params& params) {
  constexpr u32 line = 64;
  static_assert(sizeof params / line < threads / 4);
  __shared__ volatile u32 sink[threads];
  if (const u32 offset = threadIdx.x / 4 * line; offset < sizeof params) {
    sink[threadIdx.x] = reinterpret_cast<const u32*>(&params)[offset / 4];
  }
}

template <Config C>
__global__ void __launch_bounds__(threads, C.aligned ? 8 : 4) rope(const __grid_constant__ Params params) {
  static_assert(threads == max_dim / 2);
  __shared__ Tables tables;
  const Problem& p = params.problem;
  const u64 turns = static_cast<int>(threadIdx.x) < p.rotary_dim / 2 ? p.frequencies.turns[threadIdx.x] : 0;
  if (blockIdx.x < first_wave) warm_parameters(params);
  ptx::pdl_wait_and_launch_dependents();

#pragma unroll 1
  for (u32 item = blockIdx.x; item < params.items; item += gridDim.x) {
    Lane<C> lane(params, params.slices.quotient(static_cast<int>(item)));
    const int begin = params.slices.remainder(static_cast<int>(item)) * params.slice_heads;
    const int end = lesser(begin + params.slice_heads, p.heads);
    const auto own = static_cast<int>(threadIdx.x / C.lanes);
    auto next = lane.load(begin + own, end);
    const u64 position = lane.position();
    if (C.normalizes && item == blockIdx.x) fill_weights<C>(tables, p);
    fill_rotations(tables, p, position * turns);
    __syncthreads();
    lane.read(tables);
#pragma unroll 1
    for (int round = begin; round < end; round += C.heads_at_once()) {
      const auto head = next;
      next = lane.load(round + C.heads_at_once() + own, end);
      lane.finish(head, tables);
    }
    __syncthreads();
  }
}

}  // namespace samebits::ops::rope
