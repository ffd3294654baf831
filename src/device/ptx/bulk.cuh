// Bulk copies of plain memory, beside `bulk_load`. Addresses and sizes are multiples of 16.
#pragma once

#include "device/ptx/tma.cuh"

namespace samebits::ptx {

SB_INLINE void bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

/// L2 is coherent, so this may come before `pdl_wait`.
SB_INLINE void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

}  // namespace samebits::ptx
