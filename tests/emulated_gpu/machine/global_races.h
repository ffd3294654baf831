// Finds two blocks of a launch that touch the same bytes of global memory, one of them writing, with nothing to order
// them. A release is taken to order its block's earlier accesses before every later acquire, at whichever address.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "fault.h"

namespace samebits::emulated {

/// It is aligned to a power of two that is at least its size.
struct GlobalAccess {
  u64 address;
  u32 bytes;
  bool writes = false;
  bool strong = false;  // two such accesses never race
  bool changes = true;  // two blocks may write the same value
};

class GlobalRaces {
 public:
  /// A block, as this check knows it.
  struct Actor {
    u32 epoch = 0;
    u32 acquired = 0;  // how many releases it has seen
  };

  Actor new_actor(u64 block);
  void release(Actor& actor);
  void acquire(Actor& actor) const { actor.acquired = releases_; }
  void record(const Actor& actor, const GlobalAccess& access);

  /// Whether the access would race with one of this launch's, if another kernel made it.
  [[nodiscard]] bool conflicts_with(const GlobalAccess& access) const;

 private:
  static constexpr u32 page_bytes = 1024;

  /// A block's time between two releases.
  struct Epoch {
    u64 block = 0;
    u32 release = ~0U;  // the number of the one that ended it
  };

  /// For each byte: an epoch and then a bit for a strong access, or 0 for none.
  using Marks = std::array<u32, page_bytes>;

  /// Of two readers, at least one is not the block that writes next.
  struct Page {
    Marks writer = {};
    Marks reader = {};
    Marks other_reader = {};
  };

  Page& page_of(u64 address);
  [[nodiscard]] bool is_ordered(u32 mark, const Actor& actor) const;
  void check(const Marks& marks, const Actor& actor, const GlobalAccess& access, const char* did) const;

  std::vector<Epoch> epochs_ = {{.release = 0}};
  u32 releases_ = 0;
  std::unordered_map<u64, Page> pages_;
  u64 latest_number_ = ~u64{0};
  Page* latest_ = nullptr;
};

}  // namespace samebits::emulated
