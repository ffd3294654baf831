// Host memory serves as the GPU's. A kernel may touch only the regions that it has been given.
#pragma once

#include <vector>

#include "fault.h"

namespace samebits::emulated {

struct Region {
  u64 begin = 0;
  u64 end = 0;
  bool writable = false;
  const char* name = "";

  [[nodiscard]] bool holds(u64 address, u64 bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Region> regions) : regions_(std::move(regions)) {}

  u8* at(u64 address, u64 bytes, bool writes) {
    if (!latest_[writes].holds(address, bytes)) select(address, bytes, writes);
    return reinterpret_cast<u8*>(address);
  }

  /// Whether the region of the latest read shares bytes with a writable one.
  [[nodiscard]] bool latest_read_may_change() const { return latest_read_may_change_; }

 private:
  void select(u64 address, u64 bytes, bool writes);
  [[nodiscard]] const Region& find(u64 address, u64 bytes, bool writes) const;

  std::vector<Region> regions_;
  Region latest_[2];  // that was read, and written
  bool latest_read_may_change_ = false;
};

/// Fills memory with what no kernel can use: by `choice`, NaN or a huge number in every floating-point type. One alone
/// would not do, since a maximum passes over NaN, and a product with 0 over the other.
inline void fill_with_garbage(void* data, u64 bytes, u64 choice) {
  const u8 pattern[2][2] = {{0xFF, 0x7F}, {0x7B, 0x7B}};
  const u8 even = pattern[choice % 2][0];
  const u8 odd = pattern[choice % 2][1];
  auto* to = static_cast<u8*>(data);
  for (u64 i = 0; i + 1 < bytes; i += 2) to[i] = even, to[i + 1] = odd;
  if (bytes % 2 != 0) to[bytes - 1] = even;
}

}  // namespace samebits::emulated
