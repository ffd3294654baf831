#include "machine/launch.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "cpu/machine.h"
#include "machine/block.h"

namespace samebits::emulated {
namespace {

constexpr u64 resident_blocks = 3;
constexpr int patience = 1 << 14;  // rounds without progress

class Scheduler {
 public:
  explicit Scheduler(Launch& launch) : launch_(launch), random_(launch.seed), waiting_(launch.blocks.count()) {
    std::iota(waiting_.begin(), waiting_.end(), 0);
    std::ranges::shuffle(waiting_, random_);
    while (blocks_.size() < lesser(resident_blocks, launch.blocks.count())) blocks_.emplace_back(launch);
  }

  void run() {
    for (int idle = 0; admit(); idle = launch_.progressed ? 0 : idle + 1) {
      if (idle == patience) report_deadlock();
      launch_.progressed = false;
      for (const Runner& runner : runners_) {
        const u64 draw = random_();
        if (draw % runner.period == 0 && runner.warp->run(i64{16} << (draw >> 32) % 8)) launch_.progressed = true;
      }
    }
  }

 private:
  struct Runner {
    Warp* warp;
    u32 period;  // it has a turn in one of so many rounds
  };

  /// Replaces the blocks that have ended. Returns whether any is resident.
  bool admit() {
    std::erase_if(runners_, [](const Runner& runner) { return runner.warp->live == 0; });
    for (Block& block : blocks_) {
      if (!block.ended() || waiting_.empty()) continue;
      block.restart(waiting_.back(), random_());
      waiting_.pop_back();
      for (Warp& warp : block.warps) runners_.push_back({&warp, 1U << random_() % 4});
      std::ranges::shuffle(runners_, random_);
    }
    return !runners_.empty();
  }

  [[noreturn]] void report_deadlock() const {
    std::set<std::string> places;
    std::ostringstream lines;
    for (const Runner& runner : runners_) {
      const Warp& warp = *runner.warp;
      const std::string place = warp.whereabouts();
      if (places.insert(place).second)
        lines << "\n  warp " << warp.index << " of block " << warp.block.index << ' ' << place;
    }
    fault("deadlock, with ", waiting_.size(), " blocks yet to start:", lines.str());
  }

  Launch& launch_;
  std::mt19937_64 random_;
  std::vector<u64> waiting_;
  std::deque<Block> blocks_;
  std::vector<Runner> runners_;
};

}  // namespace

void run(Launch& launch) {
  const cpu::IeeeMode ieee;
  Scheduler(launch).run();
  launch.overlap.end(std::move(launch.races));
}

}  // namespace samebits::emulated
