#include "machine/global_memory.h"

#include <algorithm>

namespace samebits::emulated {

void GlobalMemory::select(u64 address, u64 bytes, bool writes) {
  const Region& found = latest_[writes] = find(address, bytes, writes);
  if (writes) return;
  latest_read_may_change_ = std::ranges::any_of(regions_, [&](const Region& region) {
    return region.writable && region.begin < found.end && found.begin < region.end;
  });
}

const Region& GlobalMemory::find(u64 address, u64 bytes, bool writes) const {
  for (const Region& region : regions_) {
    if (region.holds(address, bytes) && (region.writable || !writes)) return region;
  }
  const char* verb = writes ? "writes " : "reads ";
  if (regions_.empty()) fault(verb, "global memory, of which it has none");
  const Region& nearest = *std::ranges::min_element(regions_, {}, [&](const Region& region) {
    return address < region.begin ? region.begin - address : address - lesser(address, region.end - 1);
  });
  if (nearest.holds(address, bytes)) fault("writes to ", nearest.name, ", which is read-only");
  fault(verb, bytes, " bytes out of range in global memory, at ", reinterpret_cast<void*>(address), ": byte ",
        static_cast<i64>(address - nearest.begin), " of ", nearest.name, ", which spans ", nearest.end - nearest.begin);
}

}  // namespace samebits::emulated
