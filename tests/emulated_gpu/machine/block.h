// A resident thread block: its warps, shared memory and barriers.
#pragma once

#include <map>

#include "machine/global_view.h"
#include "machine/launch.h"
#include "machine/races.h"
#include "machine/warp.h"

namespace samebits::emulated {

enum class Reduction : u8 { none, count, all, any };

struct MemoryBarrier {
  /// An arrival that follows a thread's copies. It happens as late as it can: when somebody tests the barrier.
  struct Deferred {
    Warp* warp;
    int lane;
    u64 copies;  // that the thread had issued
    Clock clock;
  };

  int expected = 0;
  int pending = 0;
  u64 phase = 0;
  Clock gathered = {};
  Clock published = {};  // by the phases that are complete
  std::deque<Deferred> deferred = {};
};

class Block {
 public:
  explicit Block(Launch& launch);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  Launch& launch;
  u64 index = 0;
  u64 garbage = 0;  // which kind its memory starts with
  std::vector<u8> shared;
  Races races;
  GlobalView global;
  /// What strong accesses to shared memory have released, at whichever address.
  Clock flags = {};
  std::map<u32, MemoryBarrier> memory_barriers;
  std::deque<Warp> warps;

  void restart(u64 new_index, u64 new_garbage);
  [[nodiscard]] bool ended() const { return running_ == 0; }
  void retire(const Warp& warp);

  /// At a named barrier for that many threads, or with 0 for all that are left. `votes` are for a reduction.
  void arrive(Warp& warp, u32 id, u32 threads, Mask votes);

  /// Checks an access, and returns its offset in `shared`.
  [[nodiscard]] u32 shared_offset(u32 address, u32 bytes) const {
    const u32 offset = address - shared_start;
    if (u64{offset} + bytes > shared.size()) {
      fault("is out of range in shared memory, at byte ", static_cast<int>(offset), " of ", shared.size());
    }
    return offset;
  }

 private:
  struct NamedBarrier {
    u32 threads = 0;
    u32 arrived = 0;  // warps
    u32 waiting = 0;  // a bit for each warp
    u32 voters = 0;
    u32 votes = 0;
    Clock clock = {};
  };

  void open_if_complete(NamedBarrier& barrier);

  std::array<NamedBarrier, 16> barriers_;
  u32 running_ = 0;
  Clock retired_ = {};
};

}  // namespace samebits::emulated
