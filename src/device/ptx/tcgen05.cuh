// Blackwell's tensor core, and the tensor memory (TMEM) that holds its accumulators.
//
// One thread issues products, copies and commits. A whole warp allocates, loads and stores. A kernel is `Paired` in all
// of its instructions or in none. A CTA pair is ranks 2i and 2i + 1 of a cluster, and the even one issues for both.
#pragma once

#include "device/core/descriptors.h"
#include "device/ptx/grid.cuh"

namespace samebits::ptx {

// clang-format off
#define SB_BY_GROUP(PAIRED, BEFORE, AFTER, ...)                                             \
  if constexpr (PAIRED) { asm volatile(BEFORE ".cta_group::2" AFTER :: __VA_ARGS__ : "memory"); } \
  else { asm volatile(BEFORE ".cta_group::1" AFTER :: __VA_ARGS__ : "memory"); }

/// Writes the address of `columns` columns to the shared word at `slot`. The block allocates nothing after that.
template <bool Paired>
SB_INLINE void tmem_alloc(u32 slot, int columns) {
  SB_BY_GROUP(Paired, "tcgen05.alloc", ".sync.aligned.shared::cta.b32 [%0], %1;", "r"(slot), "r"(columns))
  SB_BY_GROUP(Paired, "tcgen05.relinquish_alloc_permit", ".sync.aligned;", )
}

/// The warp that allocated must do this before the block exits.
template <bool Paired>
SB_INLINE void tmem_dealloc(u32 address, int columns) {
  SB_BY_GROUP(Paired, "tcgen05.dealloc", ".sync.aligned.b32 %0, %1;", "r"(address), "r"(columns))
}

/// Arrives once at `barrier` when all products and copies that this thread has issued are done.
template <bool Paired>
SB_INLINE void tcgen05_commit(u32 barrier) {
  SB_BY_GROUP(Paired, "tcgen05.commit", ".mbarrier::arrive::one.shared::cluster.b64 [%0];", "r"(barrier))
}

/// The same, in each block of the mask `ranks`.
template <bool Paired>
SB_INLINE void tcgen05_commit(u32 barrier, u16 ranks) {
  SB_BY_GROUP(Paired, "tcgen05.commit", ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;",
              "r"(barrier), "h"(ranks))
}

/// Copies a `core::scale_tile` to 4 columns of every warp's lanes. In a pair, each block copies its own.
template <bool Paired>
SB_INLINE void tmem_copy_scales(u32 to, core::SharedDescriptor from) {
  SB_BY_GROUP(Paired, "tcgen05.cp", ".32x128b.warpx4 [%0], %1;", "r"(to), "l"(from.bits()))
}

#define SB_MMA(KIND, A, SCALES, ...)                                                        \
  SB_BY_GROUP(Op.paired(), "{ .reg .pred add; setp.ne.b32 add, %3, 0; tcgen05.mma",         \
              ".kind::" KIND " [%0], " A ", %1, %2, " SCALES "add; }",                      \
              "r"(d), "l"(b.bits()), "r"(instruction), "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define SB_MMA_BY_KIND(A, VALUE)                                                            \
  static_assert(Op.valid());                                                                \
  static_assert(!Op.double_k || capability == 107, "only sm_107 has MMAs of double K");     \
  const u32 instruction = core::instruction_descriptor<Op>(scales.a_byte, scales.b_byte);   \
  using enum core::MmaKind;                                                                 \
  if constexpr (Op.kind == f16) { SB_MMA("f16", A, "", VALUE) }                             \
  if constexpr (Op.kind == f8) { SB_MMA("f8f6f4", A, "", VALUE) }                           \
  if constexpr (Op.kind == mxf8) { SB_MMA("mxf8f6f4.block_scale", A, "[%5], [%6], ", VALUE, "r"(scales.a), "r"(scales.b)) }     \
  if constexpr (Op.kind == mxf4) { SB_MMA("mxf4.block_scale.block32", A, "[%5], [%6], ", VALUE, "r"(scales.a), "r"(scales.b)) } \
  if constexpr (Op.kind == nvf4) { SB_MMA("mxf4nvf4.block_scale.block16", A, "[%5], [%6], ", VALUE, "r"(scales.a), "r"(scales.b)) }

/// Where a step's block scales lie in TMEM, and their first byte within each word.
struct TmemScales {
  u32 a = 0;
  u32 b = 0;
  u32 a_byte = 0;
  u32 b_byte = 0;
};

/// One instruction of `Op`, with sums at `d` in TMEM.
template <core::Mma Op>
SB_INLINE void tcgen05_mma(u32 d, core::SharedDescriptor a, core::SharedDescriptor b, bool accumulate, TmemScales scales = {}) {
  SB_MMA_BY_KIND("%4", "l"(a.bits()))
}

/// The same with `a` in TMEM: a row to a lane, and 8 columns to a step.
template <core::Mma Op>
SB_INLINE void tcgen05_mma(u32 d, u32 a, core::SharedDescriptor b, bool accumulate, TmemScales scales = {}) {
  SB_MMA_BY_KIND("[%4]", "r"(a))
}

/// To hand TMEM to another thread, wait for loads or stores, fence before, and arrive. That thread waits at the
/// barrier, and fences after.
SB_INLINE void tmem_wait_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
SB_INLINE void tmem_wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
SB_INLINE void tcgen05_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
SB_INLINE void tcgen05_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// An asm statement needs its operands spelled out, so each count of registers is a row of the tables below.
#define SB_T_1 "%0"
#define SB_T_2 SB_T_1 ", %1"
#define SB_T_4 SB_T_2 ", %2, %3"
#define SB_T_8 SB_T_4 ", %4, %5, %6, %7"
#define SB_T_16 SB_T_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SB_T_32 SB_T_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SB_T_64 SB_T_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SB_V_1(C, i) C(v[i])
#define SB_V_2(C, i) SB_V_1(C, i), SB_V_1(C, (i) + 1)
#define SB_V_4(C, i) SB_V_2(C, i), SB_V_2(C, (i) + 2)
#define SB_V_8(C, i) SB_V_4(C, i), SB_V_4(C, (i) + 4)
#define SB_V_16(C, i) SB_V_8(C, i), SB_V_8(C, (i) + 8)
#define SB_V_32(C, i) SB_V_16(C, i), SB_V_16(C, (i) + 16)
#define SB_V_64(C, i) SB_V_32(C, i), SB_V_32(C, (i) + 32)

// `tmem_load_row` and `tmem_store_row`: lane l of the warp has N columns of the lane l past that of `address`.
#define SB_ROW(N)                                                                                                    \
  SB_INLINE void tmem_load_row(float (&v)[N], u32 address) {                                                       \
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x" #N ".b32 {" SB_T_##N "}, [%" #N "];"                             \
                 : SB_V_##N("=f", 0) : "r"(address) : "memory");                                                     \
  }                                                                                                                  \
  SB_INLINE void tmem_store_row(u32 address, const float (&v)[N]) {                                                \
    asm volatile("tcgen05.st.sync.aligned.32x32b.x" #N ".b32 [%" #N "], {" SB_T_##N "};"                             \
                 :: SB_V_##N("f", 0), "r"(address) : "memory");                                                      \
  }                                                                                                                  \
  SB_INLINE void tmem_store_row(u32 address, const u32 (&v)[N]) {                                                  \
    asm volatile("tcgen05.st.sync.aligned.32x32b.x" #N ".b32 [%" #N "], {" SB_T_##N "};"                             \
                 :: SB_V_##N("r", 0), "r"(address) : "memory");                                                      \
  }

SB_ROW(1) SB_ROW(2) SB_ROW(4) SB_ROW(8) SB_ROW(16) SB_ROW(32) SB_ROW(64)

// `tmem_load_row_max` also reduces what it loads. It needs `Architecture::fused_row_max`.
#define SB_REDUCED_ROW(OP, N, ADDRESS)                                                                               \
  SB_INLINE void tmem_load_row_##OP(float (&v)[N], float& reduced, u32 address) {                                  \
    asm volatile("tcgen05.ld.red.sync.aligned.32x32b.x" #N "." #OP ".f32 {" SB_T_##N "}, %" #N ", [%" #ADDRESS "];"  \
                 : SB_V_##N("=f", 0), "=f"(reduced) : "r"(address) : "memory");                                      \
  }

SB_REDUCED_ROW(max, 32, 33) SB_REDUCED_ROW(max, 64, 65)

// `tmem_load_fragment`: 16 lanes by 2 N columns, held as a warp holds the sums of a wgmma.
#define SB_FRAGMENT(N, REPEATS)                                                                                      \
  SB_INLINE void tmem_load_fragment(float (&v)[N], u32 address) {                                                  \
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x" #REPEATS ".b32 {" SB_T_##N "}, [%" #N "];"                      \
                 : SB_V_##N("=f", 0) : "r"(address) : "memory");                                                     \
  }

SB_FRAGMENT(16, 4) SB_FRAGMENT(32, 8) SB_FRAGMENT(64, 16)
// clang-format on

}  // namespace samebits::ptx
