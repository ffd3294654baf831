// CUDA's built-ins and the wrappers of src/device/ptx/, on the emulated SM. The build hides the real wrappers.
#pragma once

#include "device/core/descriptors.h"
#include "support/emulated_sm100.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define SB_INLINE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define threadIdx emulated::sm.thread_index
#define blockIdx emulated::sm.block_index
#define gridDim emulated::sm.blocks

namespace samebits {

// clang-format off
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };

inline u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
inline float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
u32 __vmaxu2(u32 a, u32 b);
inline int __popc(u32 x) { return std::popcount(x); }
inline u32 __funnelshift_lc(u32 low, u32 high, u32 shift) { return (u64{high} << 32 | low) << lesser(shift, 32U) >> 32; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }
inline void atomicMax(u32* address, u32 value) { *address = greater(*address, value); }
inline void* __cvta_shared_to_generic(u32 address) { return emulated::sm.at(address, 16); }
inline void __threadfence() {}
inline void __syncthreads() { emulated::sm.sync_block(); }
inline void __syncwarp() { emulated::sm.meet(); }

template <class T> T __shfl_sync(u32 /*lanes*/, T value, u32 lane) {
  u64 bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, &emulated::sm.meet(bits)[lane], sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(u32 lanes, T value, u32 mask) { return __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(u32 lanes, T value, u32 distance) {
  const u32 lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane < distance ? lane : lane - distance);
}
inline u32 __ballot_sync(u32 /*lanes*/, bool vote) {
  u32 votes = 0;
  for (int lane = 0; const u64 one : emulated::sm.meet(u64{vote})) votes |= one << lane++;
  return votes;
}
inline bool __any_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
inline bool __all_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote) == lanes; }
inline u32 __reduce_max_sync(u32 /*lanes*/, u32 value) { return std::ranges::max(emulated::sm.meet(value)); }
// NOLINTEND(bugprone-reserved-identifier)

namespace ptx {

using emulated::sm;

struct Coordinates { int axis[4]; };
struct Descriptor { u32 low, high; };
using emulated::TensorScales;

// Blocks run one after another, with no clusters.
inline void wait_for_prior_grid() {}
inline void allow_next_grid() {}
inline int cluster_size() { return 1; }
inline int cluster_rank() { return 0; }
inline int cluster_index() { return static_cast<int>(blockIdx.x); }
inline int cluster_count() { return static_cast<int>(gridDim.x); }
template <int> void shrink_registers() {}
template <int> void grow_registers() {}
inline void prefetch(const TensorMap& /*map*/) {}
inline void fence_mbarrier_init() {}
void pin(auto& /*registers*/) {}
inline bool elect_one() { sm.meet(); return threadIdx.x % 32 == 0; }

#define SB_NOT_EMULATED(NAME) template <int = 0> void NAME(const auto&...) { sm.require(false, #NAME " is not emulated"); }
SB_NOT_EMULATED(cluster_arrive) SB_NOT_EMULATED(cluster_wait) SB_NOT_EMULATED(mbarrier_arrive_at)
SB_NOT_EMULATED(tma_load_multicast) SB_NOT_EMULATED(tma_prefetch) SB_NOT_EMULATED(tma_store)
SB_NOT_EMULATED(bulk_load) SB_NOT_EMULATED(bulk_load_multicast) SB_NOT_EMULATED(commit_stores)
SB_NOT_EMULATED(wait_for_store_reads) SB_NOT_EMULATED(store_matrices) SB_NOT_EMULATED(store_u8)
SB_NOT_EMULATED(store_u16) SB_NOT_EMULATED(load_u32x4)
u32 pack_e2m1(const auto& /*values*/) { sm.require(false, "FP4 is not emulated"); return 0; }

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float tanh(float x) { return std::tanh(x); }
inline float reciprocal(float x) { return 1 / x; }
template <DType Type> float widen(u32 bits) {
  return Type == DType::e8m0 ? e8m0_value(bits & 0xFF) : cpu::decode(Type, bits & ~0U >> (32 - 8 * size_of(Type)));
}
template <DType Type> u32 pack_pair(float low, float high) { return cpu::encode(Type, low) | cpu::encode(Type, high) << 8 * size_of(Type); }
template <DType Type> u32 pack_quad(float a, float b, float c, float d) { return pack_pair<Type>(a, b) | pack_pair<Type>(c, d) << 16; }

inline u32 shared_base() { return 0; }
inline u32 load_u32(u32 address) { u32 word = 0; std::memcpy(&word, sm.at(address, 4), 4); return word; }
inline void load_f32x2(u32 address, float* values) { std::memcpy(values, sm.at(address, 8), 8); }
inline void load_f32x4(u32 address, float* values) { std::memcpy(values, sm.at(address, 16), 16); }
inline void store_f32x2(u32 address, float x, float y) { const float2 pair = {x, y}; std::memcpy(sm.at(address, 8), &pair, 8); }
inline void store_f32x4(u32 address, const float* values) { std::memcpy(sm.at(address, 16), values, 16); }
inline void fence_async_proxy() { sm.me().owes_proxy_fence = false; }
// clang-format on

/// Kernels store words only for the tensor core to read.
inline void store_u32x4(u32 address, const u32 (&words)[4]) {
  std::memcpy(sm.at(address, 16), words, 16);
  sm.me().owes_proxy_fence = true;
}

inline void fill_16_bytes(u32 address, u32 word) { store_u32x4(address, {word, word, word, word}); }

inline void mbarrier_init(u32 barrier, int arrivals) {
  sm.at(barrier, 8);
  sm.require(!sm.barriers.contains(barrier), "two barriers share an address");
  if (sm.miscount) arrivals = sm.miscount(barrier, arrivals);
  sm.barriers[barrier] = {arrivals, arrivals};
}

inline void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  sm.check_handover();
  sm.signal(barrier, 1, bytes);
}

inline void mbarrier_arrive(u32 barrier) { mbarrier_arrive_expecting(barrier, 0); }

inline void mbarrier_wait(u32 barrier, u32 parity) {
  sm.wait([&state = sm.barrier(barrier), parity] { return state.phase != parity; });
  sm.me().owes_fence_after = true;
}

inline void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u64 /*policy*/ = 0) {
  emulated::Boxes boxes;
  std::memcpy(static_cast<void*>(&boxes), &map, sizeof boxes);
  sm.require(boxes.view.data != nullptr, "a tensor map is not set");
  sm.copy_box(to, boxes, std::to_array(at.axis), barrier);
}

template <bool Paired>
void tensor_allocate(u32 slot, int columns) {
  sm.meet();
  sm.tensor_columns = columns;
  std::memset(sm.at(slot, 4), 0, 4);
}

template <bool Paired>
void tensor_free(u32 address, int columns) {
  sm.require(address == 0 && std::cmp_equal(columns, sm.tensor_columns), "what is freed was not allocated");
  if (elect_one()) sm.tensor_columns = 0;
}

template <bool Paired>
void tensor_commit(u32 barrier) {
  sm.products.emplace_back([barrier] { sm.signal(barrier, 1, 0); });
}

template <core::Mma Op>
void tensor_mma(u32 d, core::SharedDescriptor a, core::SharedDescriptor b, bool accumulate, TensorScales scales) {
  static_assert(Op.valid());
  sm.multiply(d, a.bits(), false, b.bits(), Op.descriptor(scales.a_byte, scales.b_byte), Op.kind != core::MmaKind::f16,
              accumulate, Op.scaled() ? std::optional(scales) : std::nullopt);
}

template <bool Paired>
void tensor_copy_scales(u32 to, core::SharedDescriptor from) {
  sm.copy_to_every_warp(to, from.bits());
}

template <core::Mma Op>
void tensor_mma(u32 d, u32 a, core::SharedDescriptor b, bool accumulate) {
  static_assert(Op.valid() && !Op.scaled() && !Op.a_transposed);
  sm.multiply(d, a, true, b.bits(), Op.descriptor(), Op.kind == core::MmaKind::f8, accumulate);
}

template <int Count>
void tensor_load_row(float (&values)[Count], u32 address) {
  std::ranges::fill(values, NAN);
  const u32* from = sm.own_cells(address, Count);
  sm.me().loads.emplace_back([&values, from] { std::memcpy(values, from, sizeof values); });
}

template <int Count>
void tensor_load_row_max(float (&values)[Count], float& highest, u32 address) {
  tensor_load_row(values, address);
  highest = NAN;
  sm.me().loads.emplace_back([&] {
    for (const float value : values) highest = std::fmax(highest, value);
  });
  ++sm.fused_loads;
}

template <int Count>
void tensor_store_row(u32 address, const u32 (&words)[Count]) {
  u32* to = sm.own_cells(address, Count);
  std::fill_n(to, Count, ~0U);
  sm.me().stores.emplace_back([to, copy = std::to_array(words)] { std::ranges::copy(copy, to); });
}

inline void tensor_wait_loads() {
  for (const auto& load : std::exchange(sm.me().loads, {})) load();
}

inline void tensor_wait_stores() {
  for (const auto& store : std::exchange(sm.me().stores, {})) store();
}

inline void tensor_fence_before_sync() {
  sm.require(sm.me().loads.empty() && sm.me().stores.empty(), "tensor memory is handed over without a wait");
  sm.me().owes_fence_before = false;
}

inline void tensor_fence_after_sync() { sm.me().owes_fence_after = false; }

}  // namespace ptx
}  // namespace samebits
