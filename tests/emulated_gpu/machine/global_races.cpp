#include "machine/global_races.h"

#include <algorithm>

namespace samebits::emulated {

GlobalRaces::Actor GlobalRaces::new_actor(u64 block) {
  epochs_.push_back({.block = block});
  return {.epoch = static_cast<u32>(epochs_.size() - 1)};
}

void GlobalRaces::release(Actor& actor) {
  epochs_[actor.epoch].release = ++releases_;
  actor.epoch = new_actor(epochs_[actor.epoch].block).epoch;
}

GlobalRaces::Page& GlobalRaces::page_of(u64 address) {
  if (address / page_bytes != latest_number_) latest_ = &pages_[latest_number_ = address / page_bytes];
  return *latest_;
}

bool GlobalRaces::is_ordered(u32 mark, const Actor& actor) const {
  const Epoch& epoch = epochs_[mark / 2];
  return epoch.release <= actor.acquired || epoch.block == epochs_[actor.epoch].block;
}

void GlobalRaces::check(const Marks& marks, const Actor& actor, const GlobalAccess& access, const char* did) const {
  u32 checked = 0;
  for (u32 i = 0; i < access.bytes; ++i) {
    const u32 mark = marks[access.address % page_bytes + i];
    if (mark == checked) continue;
    checked = mark;
    if ((access.strong && mark % 2 != 0) || is_ordered(mark, actor)) continue;
    fault("has a race: it ", access.writes ? "writes" : "reads", " global memory at ",
          reinterpret_cast<void*>(access.address + i), ", which block ", epochs_[mark / 2].block, ' ', did,
          " with no release and acquire since");
  }
}

void GlobalRaces::record(const Actor& actor, const GlobalAccess& access) {
  Page& page = page_of(access.address);
  const u32 first = access.address % page_bytes;
  if (access.changes) check(page.writer, actor, access, "wrote");
  if (access.writes) {
    check(page.reader, actor, access, "read");
    check(page.other_reader, actor, access, "read");
  }
  Marks& marks = access.writes ? page.writer : is_ordered(page.reader[first], actor) ? page.reader : page.other_reader;
  std::fill_n(&marks[first], access.bytes, 2 * actor.epoch + u32{access.strong});
}

bool GlobalRaces::conflicts_with(const GlobalAccess& access) const {
  const auto found = pages_.find(access.address / page_bytes);
  if (found == pages_.end()) return false;
  const auto has_any = [&](const Marks& marks) {
    const u32* first = &marks[access.address % page_bytes];
    return std::any_of(first, first + access.bytes, [](u32 mark) { return mark != 0; });
  };
  const Page& page = found->second;
  return has_any(page.writer) || (access.writes && (has_any(page.reader) || has_any(page.other_reader)));
}

}  // namespace samebits::emulated
