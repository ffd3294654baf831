// Finds two threads that touch the same bytes of shared memory, one of them writing, with nothing to order them.
//
// An access is stamped with the time of its warp's latest release. Each warp has a vector clock: for every warp, the
// time up to which that one's accesses are ordered before its own. Its own entry is the time when its lanes last met.
#pragma once

#include <array>
#include <vector>

#include "fault.h"

namespace samebits::emulated {

using Clock = std::array<u32, 32>;

inline void join(Clock& into, const Clock& other) {
  for (std::size_t i = 0; i < into.size(); ++i) into[i] = greater(into[i], other[i]);
}

struct Thread {
  int warp;
  int lane;
};

/// Offsets count from the start of shared memory. An access is aligned to its size, which is at most 16 bytes.
class Races {
 public:
  /// In the place of a lane, for an access that is no one lane's, such as `ldmatrix`.
  static constexpr int whole_warp = 32;

  Races(int warps, u32 bytes);

  /// For a new block: all that has happened is ordered before all that follows.
  void restart();
  /// Whoever acquires `into` afterwards is ordered after what the warp has done and acquired so far.
  void release(int warp, Clock& into);
  void acquire(int warp, const Clock& from);
  /// Orders the warp's own lanes.
  void meet(int warp);

  void read(Thread thread, u32 offset, u32 bytes);
  /// Two threads may write the same value, so a write that `changes` nothing races only with reads.
  void write(Thread thread, u32 offset, u32 bytes, bool changes);
  /// Until the copy ends, nobody may touch its bytes.
  void begin_copy(Thread thread, u32 offset, u32 bytes);
  /// It counts as a write at `time`, or by default now.
  void end_copy(Thread thread, u32 offset, u32 bytes, u32 time = 0);

 private:
  static constexpr int thread_bits = 11;
  static constexpr u32 in_flight = ~0U >> thread_bits;

  /// A warp's reads of one word, since its latest release.
  struct Reads {
    u32 time;
    u32 lanes;  // for each byte, the union of its readers' codes
  };

  struct View {
    Clock clock = {};
    u32 stamp = 0;
    u32 settled = 0;  // the writes up to this entry are ordered before the warp, whoever made them
  };

  template <u32 Bytes>
  void read(Thread thread, u32 offset);
  void advance(View& view);
  [[nodiscard]] bool is_settled(int warp, u32 offset, u32 bytes) const;
  void check_writes(Thread thread, u32 offset, u32 bytes, const char* verb, bool changes = true) const;
  void check_reads(Thread thread, u32 offset, u32 bytes);
  void mark(Thread thread, u32 offset, u32 bytes, u32 time);

  u32 words_;
  u32 now_ = 0;
  bool copies_in_flight_ = false;
  std::vector<View> views_;
  std::vector<u32> writes_;   // for each byte: the time, then 6 bits for the lane and 5 for the warp
  std::vector<u32> readers_;  // for each word: a bit for each warp that has read it since it was written
  std::vector<Reads> reads_;  // for each warp and word
};

}  // namespace samebits::emulated
