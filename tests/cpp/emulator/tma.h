// The emulated TMA unit. Its copies end in any order.
#pragma once

#include <array>

#include "common/base.h"

namespace samebits::emulated {

using Origin = std::array<int, 4>;

/// Bits 7 and up of an address pick the 16-byte chunk's place in its row of `width` bytes.
constexpr u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

/// Holds the view and the box to the driver's rules.
TensorMap encode_map(const View4& view, const std::array<int, 4>& box);

/// Delivers a box to each block of the mask `ranks`, which signals its own `barrier`. Under `.cta_group::2` it signals
/// the block of its pair that has the parity of the barrier's.
void load_box(u32 to, const TensorMap& map, const Origin& origin, u32 barrier, u32 ranks, bool group_of_2);

void store_box(const TensorMap& map, const Origin& origin, u32 from);
void tma_store_commit();
void tma_store_wait_read(int pending_groups);

}  // namespace samebits::emulated
