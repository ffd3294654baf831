// The wrappers of src/device/ptx/, on the emulated chip. The build hides the real ones.
#pragma once

#include "cpu/approximate.h"
#include "cpu/formats.h"
#include "emulator/cuda.h"
#include "emulator/tensor_core.h"
#include "emulator/tma.h"

namespace samebits::ptx {

using emulated::me;
using emulated::my_block;
using emulated::require;

// clang-format off
struct Coordinates { int axis[4]; };
struct Descriptor { u32 low, high; };
struct TmemScales { u32 a = 0, b = 0, a_byte = 0, b_byte = 0; };

#define SB_NOT_EMULATED(NAME) template <int = 0> void NAME(const auto&...) { require(false, #NAME " is not emulated"); }
SB_NOT_EMULATED(bulk_load) SB_NOT_EMULATED(bulk_load_multicast) SB_NOT_EMULATED(tma_prefetch)

inline void pdl_wait() { me().follows_previous_grid = true; }
inline void pdl_launch_dependents() { emulated::launch_dependents(); }
inline void pdl_wait_and_launch_dependents() { pdl_wait(); pdl_launch_dependents(); }

// Registers and caches don't exist.
template <int> void setmaxnreg_dec() {}
template <int> void setmaxnreg_inc() {}
inline void prefetch(const TensorMap& /*map*/) {}
inline void fence_mbarrier_init() {}
void fence_operands(auto& /*registers*/) {}

// Numbers.
inline int narrow(i64 value) { return static_cast<int>(value); }
using cpu::approximate::exp2, cpu::approximate::log2, cpu::approximate::reciprocal, cpu::approximate::tanh;
template <DType Type> float widen(u32 bits) { return cpu::widen(Type, bits & ~0U >> (32 - 8 * size_of(Type))); }
template <DType Type> u32 pack_pair(float low, float high) { return cpu::encode(Type, low) | cpu::encode(Type, high) << 8 * size_of(Type); }
template <DType Type> u32 pack_quad(float a, float b, float c, float d) { return pack_pair<Type>(a, b) | pack_pair<Type>(c, d) << 16; }
u32 pack_e2m1(const auto& value) {
  u32 codes = 0;
  for (int i = 0; i < 8; ++i) codes |= cpu::encode(DType::e2m1x2, value(i)) << 4 * i;
  return codes;
}
template <DType From, DType To> u32 widen_pair(u32 bits) { return pack_pair<To>(widen<From>(bits), widen<From>(bits >> 8)); }
template <DType Type> u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return std::fma(widen<Type>(a >> shift), widen<Type>(b >> shift), widen<Type>(c >> shift)); };
  return pack_pair<Type>(half(0), half(16));
}
template <DType Type> u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<Type>(a, b, 0x80008000); }
inline u32 broadcast_half(u32 pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001; }
inline u32 masked_or(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }

// Shared memory.
inline u32 mapa(u32 address, u32 rank) { return rank << emulated::Block::rank_shift | emulated::Block::offset_of(address); }
inline u32 shared_base() { return mapa(emulated::Block::reserved_bytes, my_block().rank); }
inline void load_bytes(u32 address, void* to, std::size_t bytes) { std::memcpy(to, emulated::shared_to_read(address, bytes), bytes); }
inline void store_bytes(u32 address, const void* from, std::size_t bytes) { std::memcpy(emulated::shared_to_write(address, bytes), from, bytes); }
inline u32 load_u32(u32 address) { u32 word = 0; load_bytes(address, &word, 4); return word; }
inline void load_u32x2(u32 address, u32* words) { load_bytes(address, words, 8); }
inline void load_u32x4(u32 address, u32 (&words)[4]) { load_bytes(address, words, 16); }
inline void load_f32x2(u32 address, float* values) { load_bytes(address, values, 8); }
inline void load_f32x4(u32 address, float* values) { load_bytes(address, values, 16); }
inline void store_u8(u32 address, u32 value) { store_bytes(address, &value, 1); }
inline void store_u16(u32 address, u32 value) { store_bytes(address, &value, 2); }
inline void store_u32(u32 address, u32 value) { store_bytes(address, &value, 4); }
inline void store_f32(u32 address, float value) { store_bytes(address, &value, 4); }
inline void store_f32x2(u32 address, float x, float y) { const float2 pair = {x, y}; store_bytes(address, &pair, 8); }
inline void store_f32x4(u32 address, const float* values) { store_bytes(address, values, 16); }
inline void store_u32x4(u32 address, const u32 (&words)[4]) { store_bytes(address, words, 16); }
inline void fill_16_bytes(u32 address, u32 word) { store_u32x4(address, {word, word, word, word}); }
using emulated::fence_async_proxy;

/// Lane 8i + r gives the address of row r of matrix i, and word i of lane 4r + c is word c of that row.
inline void stmatrix(u32 address, const u32 (&words)[4]) {
  const emulated::Lanes rows = emulated::meet(address);
  const u32 lane = me().index % 32;
  for (u32 i = 0; i < 4; ++i) store_bytes(static_cast<u32>(rows[8 * i + lane / 4]) + lane % 4 * 4, &words[i], 4);
}

// Warps, blocks and clusters.
inline bool elect_one() { emulated::meet(); return me().index % 32 == 0; }
inline int cluster_size() { return static_cast<int>(my_block().cluster.blocks.size()); }
inline int cluster_rank() { return static_cast<int>(my_block().rank); }
inline int cluster_index() { return static_cast<int>(blockIdx.x) / cluster_size(); }
inline int cluster_count() { return static_cast<int>(gridDim.x) / cluster_size(); }
inline void named_barrier_sync(int id, int threads) { auto& barrier = my_block().named_barriers.at(id); barrier.wait(barrier.arrive(threads)); }
inline void cluster_arrive() {
  emulated::check_handover();
  me().cluster_round = my_block().cluster.barrier.arrive(my_block().threads.size() * cluster_size());
}
inline void cluster_wait() { my_block().cluster.barrier.wait(me().cluster_round); me().owes_fence_after = true; }
inline void cluster_sync() { cluster_arrive(); cluster_wait(); }
inline void clc_try_cancel(u32 reply, u32 barrier) { emulated::try_cancel(reply, barrier); }
inline int clc_cancelled_block(u32 reply) { return emulated::read_reply(reply); }

// The TMA unit.
inline u32 own_rank() { return 1U << my_block().rank; }
inline void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) { emulated::load_box(to, map, std::to_array(at.axis), barrier, ranks, false); }
inline void tma_load_for_pairs(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) { emulated::load_box(to, map, std::to_array(at.axis), barrier, ranks, true); }
inline void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u64 /*policy*/ = 0) { tma_load_multicast(to, map, at, barrier, own_rank()); }
inline void tma_load_for_pair(u32 to, const TensorMap& map, Coordinates at, u32 barrier) { tma_load_for_pairs(to, map, at, barrier, own_rank()); }
inline void tma_store(const TensorMap& map, Coordinates at, u32 from) { emulated::store_box(map, std::to_array(at.axis), from); }
using emulated::tma_store_commit;
template <int Pending> void tma_store_wait_read() { emulated::tma_store_wait_read(Pending); }

// The tensor core.
template <bool Paired> void tmem_alloc(u32 slot, int columns) { emulated::allocate(Paired, slot, columns); }
template <bool Paired> void tmem_dealloc(u32 address, int columns) { emulated::deallocate(Paired, address, columns); }
template <bool Paired> void tcgen05_commit(u32 barrier, u16 ranks = own_rank()) { emulated::commit(Paired, barrier, ranks); }
template <bool Paired> void tmem_copy_scales(u32 to, core::SharedDescriptor from) { emulated::copy_to_every_warp(Paired, to, from.bits()); }
template <int Count> void tmem_load_row(float (&values)[Count], u32 address) { emulated::load_row(values, address); }
template <int Count> void tmem_load_fragment(float (&values)[Count], u32 address) { emulated::load_fragment(values, address); }
template <int Count> void tmem_store_row(u32 address, const u32 (&words)[Count]) { emulated::store_row(address, words); }
inline void tmem_wait_loads() { for (const auto& load : std::exchange(me().loads, {})) load(); }
inline void tmem_wait_stores() { for (const auto& store : std::exchange(me().stores, {})) store(); }
inline void tcgen05_fence_after_sync() { me().owes_fence_after = false; }
// clang-format on

inline void tcgen05_fence_before_sync() {
  require(me().loads.empty() && me().stores.empty(), "tensor memory is handed over without a wait");
  me().owes_fence_before = false;
}

template <core::Mma Op>
void tcgen05_mma(u32 d, core::SharedDescriptor a, core::SharedDescriptor b, bool accumulate, TmemScales scales = {}) {
  emulated::multiply({Op.kind, Op.paired(), d, a.bits(), false, b.bits(),
                      core::instruction_descriptor<Op>(scales.a_byte, scales.b_byte), accumulate, scales.a, scales.b});
}

template <core::Mma Op>
void tcgen05_mma(u32 d, u32 a, core::SharedDescriptor b, bool accumulate) {
  emulated::multiply({Op.kind, Op.paired(), d, a, true, b.bits(), Op.descriptor(), accumulate, 0, 0});
}

template <int Count>
void tmem_load_row_max(float (&values)[Count], float& highest, u32 address) {
  require(emulated::chip.traits.arch->fused_row_max, "this architecture has no fused maximum");
  tmem_load_row(values, address);
  highest = NAN;
  me().loads.emplace_back([&] {
    for (const float value : values) highest = std::fmax(highest, value);
  });
  ++emulated::chip.fused_loads;
}

// Transaction barriers.

inline void mbarrier_init(u32 barrier, int arrivals) {
  const u32 offset = my_block().own_offset(barrier);
  if (emulated::chip.miscount) arrivals = emulated::chip.miscount(static_cast<int>(barrier - shared_base()), arrivals);
  require(my_block().mbarriers.try_emplace(offset, arrivals, arrivals).second, "two barriers share an address");
}

inline void mbarrier_arrive_at(u32 barrier, u32 rank, int expected_bytes = 0) {
  emulated::check_handover();
  my_block().cluster.block(rank).mbarrier(my_block().own_offset(barrier)).signal(1, expected_bytes);
}

inline void mbarrier_arrive_expect_tx(u32 barrier, int bytes) { mbarrier_arrive_at(barrier, my_block().rank, bytes); }
inline void mbarrier_arrive(u32 barrier) { mbarrier_arrive_at(barrier, my_block().rank); }

inline void mbarrier_wait(u32 barrier, u32 parity) {
  emulated::pause();
  emulated::Mbarrier& state = my_block().mbarrier(my_block().own_offset(barrier));
  state.waiters.wait_until([&] { return state.phase != parity; });
  state.unawaited_commit = false;
  me().owes_fence_after = true;
}

inline void release_to_cluster() { fence_async_proxy(); }
inline void wait_in_cluster(u32 barrier, u32 parity) { mbarrier_wait(barrier, parity); }
inline void arrive_in_cluster(u32 barrier) {
  mbarrier_arrive_at(mapa(barrier, my_block().rank), barrier >> emulated::Block::rank_shift);
}

}  // namespace samebits::ptx
