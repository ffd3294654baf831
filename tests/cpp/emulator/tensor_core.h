// The emulated `tcgen05`. It takes descriptors as bits. A block's products, copies and commits end in order.
#pragma once

#include <span>

#include "common/base.h"
#include "device/core/descriptors.h"

namespace samebits::emulated {

/// `paired` is `.cta_group::2`. The address lands in the shared word at `slot`.
void allocate(bool paired, u32 slot, u32 count);
void deallocate(bool paired, u32 address, u32 count);

/// The operands of `tcgen05.mma`, with 128 rows in each block.
struct Product {
  core::MmaKind kind;
  bool paired;
  u32 d;
  u64 a;  // a descriptor, or else an address in tensor memory
  bool a_in_tensor;
  u64 b;
  u32 instruction;
  bool accumulate;
  u32 a_scales;
  u32 b_scales;
};

void multiply(const Product& product);

/// `tcgen05.cp.32x128b.warpx4`, with no swizzle.
void copy_to_every_warp(bool paired, u32 to, u64 from);

void commit(bool paired, u32 barrier, u32 ranks);

// A whole warp loads or stores. The values move once the thread waits for them.

/// Shape 32x32b.
void load_row(std::span<float> values, u32 address);
void store_row(u32 address, std::span<const u32> words);

/// Shape 16x256b.
void load_fragment(std::span<float> values, u32 address);

}  // namespace samebits::emulated
