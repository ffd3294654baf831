// A block's way to global memory, through the checks for races with other blocks and with earlier kernels.
#pragma once

#include <cstring>
#include <map>

#include "machine/launch.h"

namespace samebits::emulated {

class GlobalView {
 public:
  explicit GlobalView(Launch& launch) : launch_(launch) {}

  void restart(u64 block);
  void end();

  /// Checks an access, and returns where its bytes lie. An `early` thread has not waited for the previous kernel.
  /// `stored` is what a write is about to store, if that is known.
  u8* at(GlobalAccess access, bool early, int line, const void* stored = nullptr) {
    u8* data = launch_.memory.at(access.address, access.bytes, access.writes);
    if (early || !guesses_.empty()) check_overlap(access, early, line);
    if (!access.writes && !launch_.memory.latest_read_may_change()) return data;
    if (stored != nullptr) access.changes = std::memcmp(data, stored, access.bytes) != 0;
    launch_.races.record(actor_, access);
    return data;
  }

  void release() { launch_.races.release(actor_); }
  void acquire() { launch_.races.acquire(actor_); }

  void wait_for_previous_kernel() { waits_ = true; }
  void let_next_kernel_start(bool early) { starts_next_early_ = starts_next_early_ || early; }

 private:
  void check_overlap(const GlobalAccess& access, bool early, int line);

  Launch& launch_;
  GlobalRaces::Actor actor_;
  /// Early reads of what may still change, with their lines. They are harmless if the block repeats them after a wait.
  std::map<u64, int> guesses_;
  bool waits_ = false;
  bool starts_next_early_ = false;
};

}  // namespace samebits::emulated
