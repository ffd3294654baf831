#include "machine/races.h"

#include <algorithm>
#include <bit>

namespace samebits::emulated {
namespace {

u32 bytes_in_word(u32 offset, u32 bytes) { return bytes >= 4 ? 15 : ((1U << bytes) - 1) << offset % 4; }

}  // namespace

Races::Races(int warps, u32 bytes)
    : words_(ceil_div(bytes, 4U)),
      views_(warps),
      writes_(4UL * words_),
      readers_(words_),
      reads_(u64{words_} * warps) {}

void Races::restart() {
  if (copies_in_flight_) std::ranges::fill(writes_, 0);
  copies_in_flight_ = false;
  Clock everything;
  everything.fill(now_++);
  for (int warp = 0; warp < std::ssize(views_); ++warp) {
    acquire(warp, everything);
    views_[warp].stamp = now_;
  }
}

void Races::release(int warp, Clock& into) {
  View& view = views_[warp];
  view.clock[warp] = now_;
  join(into, view.clock);
  view.stamp = ++now_;
  if (now_ == in_flight) fault("synchronizes more often than the race check can count");
}

void Races::acquire(int warp, const Clock& from) {
  View& view = views_[warp];
  join(view.clock, from);
  view.settled = *std::min_element(view.clock.begin(), view.clock.begin() + std::ssize(views_)) << 5 | 31;
}

inline bool Races::is_settled(int warp, u32 offset, u32 bytes) const {
  const u32* entries = &writes_[offset];
  u32 latest = 0;
  for (u32 i = 0; i < bytes; ++i) latest = greater(latest, entries[i]);
  return latest <= views_[warp].settled;
}

void Races::check_writes(int warp, u32 offset, u32 bytes, const char* verb, bool changes) const {
  for (u32 byte = offset; byte < offset + bytes; ++byte) {
    const u32 time = writes_[byte] >> 5;
    const int writer = static_cast<int>(writes_[byte] & 31);
    if (time == in_flight) {
      fault(verb, " byte ", byte, " of shared memory before warp ", writer, " has waited for its cp.async to there");
    }
    if (changes && writer != warp && time > views_[warp].clock[writer]) {
      fault("has a race: it ", verb, " byte ", byte, " of shared memory, which warp ", writer,
            " wrote with no barrier since");
    }
  }
}

void Races::check_reads(int warp, u32 offset, u32 bytes) {
  for (u32 word = offset / 4; word * 4 < offset + bytes; ++word) {
    for (u32 others = readers_[word] & ~(1U << warp); others != 0; others &= others - 1) {
      const int reader = std::countr_zero(others);
      const u32 entry = reads_[u64{words_} * reader + word];
      if ((entry & bytes_in_word(offset, bytes)) != 0 && entry >> 4 > views_[warp].clock[reader]) {
        fault("has a race: it writes byte ", greater(word * 4, offset), " of shared memory, which warp ", reader,
              " read with no barrier since");
      }
    }
    if (bytes >= 4) readers_[word] = 0;
  }
}

void Races::mark(int warp, u32 offset, u32 bytes, u32 time) { std::fill_n(&writes_[offset], bytes, time << 5 | warp); }

template <u32 Bytes>
void Races::read(int warp, u32 offset) {
  if (!is_settled(warp, offset, Bytes)) check_writes(warp, offset, Bytes, "reads");
  const u32 stamp = views_[warp].stamp;
  u32* __restrict readers = &readers_[offset / 4];
  u32* __restrict entries = &reads_[u64{words_} * warp + offset / 4];
  for (u32 i = 0; i < ceil_div(Bytes, 4U); ++i) readers[i] |= 1U << warp;
  for (u32 i = 0; i < ceil_div(Bytes, 4U); ++i) {
    entries[i] = (Bytes < 4 && entries[i] >> 4 == stamp ? entries[i] : stamp << 4) | bytes_in_word(offset, Bytes);
  }
}

void Races::read(int warp, u32 offset, u32 bytes) {
  switch (bytes) {
    case 1: return read<1>(warp, offset);
    case 2: return read<2>(warp, offset);
    case 4: return read<4>(warp, offset);
    case 8: return read<8>(warp, offset);
    default: return read<16>(warp, offset);
  }
}

void Races::write(int warp, u32 offset, u32 bytes, bool changes) {
  if (!is_settled(warp, offset, bytes)) check_writes(warp, offset, bytes, "writes", changes);
  check_reads(warp, offset, bytes);
  mark(warp, offset, bytes, views_[warp].stamp);
}

void Races::begin_copy(int warp, u32 offset, u32 bytes) {
  if (!is_settled(warp, offset, bytes)) check_writes(warp, offset, bytes, "copies to");
  check_reads(warp, offset, bytes);
  mark(warp, offset, bytes, in_flight);
  copies_in_flight_ = true;
}

void Races::end_copy(int warp, u32 offset, u32 bytes, u32 time) {
  mark(warp, offset, bytes, time != 0 ? time : views_[warp].stamp);
}

}  // namespace samebits::emulated
