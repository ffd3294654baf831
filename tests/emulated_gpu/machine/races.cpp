#include "machine/races.h"

#include <algorithm>
#include <bit>

namespace samebits::emulated {
namespace {

u32 bytes_in_word(u32 offset, u32 bytes) { return bytes >= 4 ? ~0U : ((1U << 8 * bytes) - 1) << offset % 4 * 8; }

/// For each byte of a word. A lane's code has the lowest bit and three of the others, so a union of codes tells whether
/// one lane made it. What the whole warp has read as one, any lane may overwrite.
constexpr auto lane_codes = [] {
  std::array<u32, Races::whole_warp + 1> codes = {};
  for (u32 lane = 0, code = 1; lane < Races::whole_warp; code += 2) {
    if (std::popcount(code) == 4) codes[lane++] = code * 0x01010101;
  }
  codes[Races::whole_warp] = 0x01010101;
  return codes;
}();

}  // namespace

Races::Races(int warps, u32 bytes)
    : words_(ceil_div(bytes, 4U)),
      views_(warps),
      writes_(4UL * words_),
      readers_(words_),
      reads_(u64{words_} * warps) {}

void Races::restart() {
  if (now_ > in_flight / 2) *this = Races(static_cast<int>(views_.size()), 4 * words_);
  if (copies_in_flight_) std::ranges::fill(writes_, 0);
  copies_in_flight_ = false;
  Clock everything;
  everything.fill(now_++);
  for (int warp = 0; warp < std::ssize(views_); ++warp) {
    acquire(warp, everything);
    views_[warp].stamp = now_;
  }
}

void Races::advance(View& view) {
  view.stamp = ++now_;
  if (now_ == in_flight) fault("synchronizes more often than the race check can count");
}

void Races::release(int warp, Clock& into) {
  join(into, views_[warp].clock);
  into[warp] = now_;
  advance(views_[warp]);
}

void Races::acquire(int warp, const Clock& from) {
  View& view = views_[warp];
  join(view.clock, from);
  const u32 least = *std::min_element(view.clock.begin(), view.clock.begin() + std::ssize(views_));
  view.settled = ((least + 1) << thread_bits) - 1;
}

void Races::meet(int warp) {
  views_[warp].clock[warp] = now_;
  advance(views_[warp]);
}

inline bool Races::is_settled(int warp, u32 offset, u32 bytes) const {
  const u32* entries = &writes_[offset];
  u32 latest = 0;
  for (u32 i = 0; i < bytes; ++i) latest = greater(latest, entries[i]);
  return latest <= views_[warp].settled;
}

void Races::check_writes(Thread thread, u32 offset, u32 bytes, const char* verb, bool changes) const {
  for (u32 byte = offset; byte < offset + bytes; ++byte) {
    if (byte > offset && writes_[byte] == writes_[byte - 1]) continue;
    const u32 time = writes_[byte] >> thread_bits;
    const Thread writer = {static_cast<int>(writes_[byte] & 31), static_cast<int>(writes_[byte] >> 5 & 63)};
    if (time == in_flight) {
      fault(verb, " byte ", byte, " of shared memory before warp ", writer.warp,
            " has waited for its cp.async to there");
    }
    if (!changes || time <= views_[thread.warp].clock[writer.warp]) continue;
    if (writer.warp != thread.warp) {
      fault("has a race: it ", verb, " byte ", byte, " of shared memory, which warp ", writer.warp,
            " wrote with no barrier since");
    }
    if (writer.lane != thread.lane && writer.lane != whole_warp) {
      fault("has a race between its lanes: it ", verb, " byte ", byte, " of shared memory, which its lane ",
            writer.lane, " wrote with no barrier since");
    }
  }
}

void Races::check_reads(Thread thread, u32 offset, u32 bytes) {
  for (u32 word = offset / 4; word * 4 < offset + bytes; ++word) {
    for (u32 warps = readers_[word]; warps != 0; warps &= warps - 1) {
      const int reader = std::countr_zero(warps);
      const Reads reads = reads_[u64{words_} * reader + word];
      const u32 lanes = reads.lanes & bytes_in_word(offset, bytes);
      if (lanes == 0 || reads.time <= views_[thread.warp].clock[reader]) continue;
      if (reader != thread.warp) {
        fault("has a race: it writes byte ", greater(word * 4, offset), " of shared memory, which warp ", reader,
              " read with no barrier since");
      }
      if ((lanes & ~lane_codes[thread.lane]) != 0) {
        fault("has a race between its lanes: lane ", thread.lane, " writes byte ", greater(word * 4, offset),
              " of shared memory, which another read with no barrier since");
      }
    }
    if (bytes >= 4) readers_[word] = 0;
  }
}

void Races::mark(Thread thread, u32 offset, u32 bytes, u32 time) {
  std::fill_n(&writes_[offset], bytes, time << thread_bits | thread.lane << 5 | thread.warp);
}

template <u32 Bytes>
void Races::read(Thread thread, u32 offset) {
  if (!is_settled(thread.warp, offset, Bytes)) check_writes(thread, offset, Bytes, "reads");
  const u32 stamp = views_[thread.warp].stamp;
  const u32 own = lane_codes[thread.lane] & bytes_in_word(offset, Bytes);
  u32* __restrict readers = &readers_[offset / 4];
  Reads* __restrict reads = &reads_[u64{words_} * thread.warp + offset / 4];
  for (u32 i = 0; i < ceil_div(Bytes, 4U); ++i) readers[i] |= 1U << thread.warp;
  if (Bytes == 16 && thread.lane == whole_warp) return void(std::fill_n(reads, Bytes / 4, Reads{stamp, own}));
  for (u32 i = 0; i < ceil_div(Bytes, 4U); ++i) reads[i] = {stamp, (reads[i].time == stamp ? reads[i].lanes : 0) | own};
}

void Races::read(Thread thread, u32 offset, u32 bytes) {
  switch (bytes) {
    case 1: return read<1>(thread, offset);
    case 2: return read<2>(thread, offset);
    case 4: return read<4>(thread, offset);
    case 8: return read<8>(thread, offset);
    default: return read<16>(thread, offset);
  }
}

void Races::write(Thread thread, u32 offset, u32 bytes, bool changes) {
  if (!is_settled(thread.warp, offset, bytes)) check_writes(thread, offset, bytes, "writes", changes);
  check_reads(thread, offset, bytes);
  const u32 stamp = views_[thread.warp].stamp;
  // Lanes that have all written one value may each read it back.
  if (!changes && writes_[offset] >> thread_bits == stamp &&
      (writes_[offset] >> 5 & 63) != static_cast<u32>(thread.lane)) {
    thread.lane = whole_warp;
  }
  mark(thread, offset, bytes, stamp);
}

void Races::begin_copy(Thread thread, u32 offset, u32 bytes) {
  if (!is_settled(thread.warp, offset, bytes)) check_writes(thread, offset, bytes, "copies to");
  check_reads(thread, offset, bytes);
  mark(thread, offset, bytes, in_flight);
  copies_in_flight_ = true;
}

void Races::end_copy(Thread thread, u32 offset, u32 bytes, u32 time) {
  mark(thread, offset, bytes, time != 0 ? time : views_[thread.warp].stamp);
}

}  // namespace samebits::emulated
