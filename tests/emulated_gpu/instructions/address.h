#pragma once

#include "machine/block.h"

namespace samebits::emulated {

/// A generic address has its space in the top byte, which is 0 in every host address and so for global memory.
constexpr u64 window_of(Space space) { return space == Space::global ? 0 : static_cast<u64>(space) << 56; }

constexpr Space space_of(u64 generic) {
  const u64 top = generic >> 56;
  return top >= static_cast<u64>(Space::shared) && top <= static_cast<u64>(Space::param) ? static_cast<Space>(top)
                                                                                         : Space::global;
}

struct Address {
  Space space;  // not generic
  u64 at;
};

/// One lane's address operand, which must be aligned to `bytes`.
inline Address address_of(const Warp& warp, Space space, Row base, int offset, int lane, u32 bytes) {
  Address address = {space, warp.get<u32>(base, lane) + offset};
  if (space == Space::generic || space == Space::global) address.at = warp.get<u64>(base, lane) + offset;
  if (space == Space::generic) address = {space_of(address.at), address.at - window_of(space_of(address.at))};
  if ((address.at & (bytes - 1)) != 0) {
    fault("has a misaligned access of ", bytes, " bytes, at ", reinterpret_cast<void*>(address.at), " in lane ", lane);
  }
  return address;
}

/// The offset in shared memory of an address operand that must lie there.
inline u32 shared_offset_of(const Warp& warp, Space space, Row base, int offset, int lane, u32 bytes) {
  const Address address = address_of(warp, space, base, offset, lane, bytes);
  if (address.space != Space::shared) fault("needs an address in shared memory");
  return warp.block.shared_offset(address.at, bytes);
}

}  // namespace samebits::emulated
