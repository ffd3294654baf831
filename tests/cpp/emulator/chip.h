// A small Blackwell or Rubin on the host, after the PTX manual. It stands in for src/device/ptx/, so a kernel's own
// source runs on it. This file has its state, and what runs threads. tma.h and tensor_core.h are its asynchronous
// units.
//
// Each thread is a fiber. Warps and units take their turns in a seeded random order, at very unequal speeds. A copy or
// a product reads its operands only when it ends, and until then its destination is garbage, so a stage that is read or
// reused early changes the result. A deadlock, a missing fence or an address out of reach throws `Fault`.
//
// It shares no arithmetic with the kernels' layouts and descriptors. It doesn't model the tensor core's rounding, the
// approximate units, registers, or any order in global memory but that of the turns.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "emulator/fiber.h"
#include "runtime/gpu.h"

namespace samebits::emulated {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Fault(otherwise);
}

using Task = std::function<void()>;
using Lanes = std::array<u64, 32>;

struct Thread;
struct Block;
struct Cluster;

/// Runs tasks after random delays, whose scale changes now and then.
class Pace {
 public:
  void later(Task task);

 private:
  u32 sloth_ = 0;
};

/// The threads that wait for something to change.
class Waiters {
 public:
  void wait_until(const auto& done) {
    while (!done()) sleep();
  }
  void wake();

 private:
  void sleep();

  std::vector<Thread*> threads_;
};

/// A barrier that threads come to.
class Meeting {
 public:
  [[nodiscard]] u32 round() const { return round_; }
  /// Returns the round to wait for.
  u32 arrive(std::size_t expected);
  void wait(u32 round) {
    waiters_.wait_until([&] { return round_ != round; });
  }

 private:
  Waiters waiters_;
  std::size_t arrived_ = 0;
  u32 round_ = 0;
};

struct Mbarrier {
  int arrivals = 0;
  int pending = 0;
  int bytes = 0;
  u32 phase = 0;
  bool unawaited_commit = false;  // which might as well have come after the block's exit
  Waiters waiters = {};

  void signal(int new_arrivals, int expected_bytes);
};

struct Thread {
  Block* block = nullptr;
  u32 index = 0;
  std::unique_ptr<Fiber> fiber;
  u32 cluster_round = 0;
  bool follows_previous_grid = false;  // it has waited for that one's end

  std::vector<u32> unfenced;  // chunks of shared memory that it has used since its last proxy fence
  std::vector<Task> loads;    // of tensor memory, until it waits for them
  std::vector<Task> stores;
  bool owes_fence_after = false;
  bool owes_fence_before = false;

  std::vector<int> store_groups = {0};  // the TMA stores of each that have yet to read. The last is not committed.
  Waiters store_waiters;
};

struct Warp {
  Pace pace;
  u32 ready = 0;  // a bit for each lane. If any is set, a turn is on its way.
  Meeting meeting;
  Lanes values[2] = {};
};

struct Block {
  /// As on a GPU, an address in shared memory has the block's rank in its high bits, and the first KiB is reserved.
  static constexpr u32 rank_shift = 24;
  static constexpr u32 reserved_bytes = 1024;

  Cluster& cluster;
  u32 rank;
  std::size_t live_threads = 0;
  bool lets_next_grid_start = false;
  std::vector<Thread> threads = {};
  std::vector<Warp> warps = {};
  std::array<Meeting, 16> named_barriers = {};
  std::map<u32, Mbarrier> mbarriers = {};
  std::vector<u8> shared = {};
  std::vector<int> unfenced = {};  // for each chunk of 16 bytes

  std::vector<u32> tensor = {};
  u32 tmem_columns = 0;  // allocated: the last so many
  bool paired = false;
  Pace tma = {};
  Pace tensor_core = {};
  std::deque<Task> products = {};  // and copies and commits, in order

  static u32 offset_of(u32 address) { return address % (1 << rank_shift); }
  /// Of a `.shared::cta` address, which must be this block's.
  [[nodiscard]] u32 own_offset(u32 address) const;

  u8* at(u32 offset, std::size_t bytes);
  /// For the TMA unit and the tensor core, which don't see a thread's stores before its fence.
  u8* async_chunk(u32 offset);
  Mbarrier& mbarrier(u32 offset);
};

struct Cluster {
  u32 first_block;
  std::deque<Block> blocks = {};
  Meeting barrier = {};
  std::array<Meeting, 8> pairs = {};
  bool refused = false;  // it has seen that launch control has nothing left

  Block& block(u32 rank);
  /// Calls `visit(block)` for each of the mask `ranks`.
  void for_each(u32 ranks, const auto& visit) {
    for (u32 rank = 0; ranks >> rank != 0; ++rank) {
      if ((ranks >> rank & 1) != 0) visit(block(rank));
    }
  }
};

/// What a test sets, and what it can read afterwards.
struct Chip {
  runtime::GpuTraits traits;
  std::mt19937 random;
  /// Plants a fault: changes the count of the barrier at `offset` in the kernel's shared memory.
  std::function<int(int offset, int arrivals)> miscount;

  int fused_loads = 0;
  int takeovers = 0;
  int early_starts = 0;  // blocks that let the next grid start before their exit
  i64 stored_bytes = 0;  // by the TMA unit

  Thread* running = nullptr;
  runtime::LaunchShape launch;
};

inline Chip chip;

inline Thread& me() { return *chip.running; }
inline Block& my_block() { return *me().block; }

/// Runs `kernel` in every thread of the grid. Clusters start in any order, and under two shapes in any mix.
void run_grid(const runtime::LaunchShape& shape, const Task& kernel);

/// Lets others move.
void pause();

/// Waits for the whole warp, and returns each lane's value.
const Lanes& meet(u64 value = 0);

/// The calling thread's own shared memory. Asynchronous units may touch what it writes only after `fence_async_proxy`.
const u8* shared_to_read(u32 address, std::size_t bytes);
u8* shared_to_write(u32 address, std::size_t bytes);
void fence_async_proxy();

/// Programmatic dependent launch. Grids run one after another, so this only checks the order of things.
void launch_dependents();

/// Cluster launch control. A cluster takes over one of its own size. No block may let the next grid start before
/// it has the last reply.
void try_cancel(u32 reply, u32 barrier);
int read_reply(u32 reply);

}  // namespace samebits::emulated
