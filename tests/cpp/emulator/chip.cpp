#include "emulator/chip.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace samebits::emulated {
namespace {

/// Fibers whose threads have exited.
std::vector<std::unique_ptr<Fiber>> spare_fibers;

/// One launch: its clusters, and everything that has yet to happen.
class Grid {
 public:
  Grid(const runtime::LaunchShape& shape, const Task& kernel) : kernel_(kernel) {
    // The blocks of a kernel that has `__shared__` variables, which are static here, must take turns.
    free_sms_ = shape.shared_bytes == 0 ? shape.cluster : chip.traits.sms;
    const int preferred = std::max(shape.preferred_cluster, shape.cluster);
    require(preferred % shape.cluster == 0 && shape.blocks % preferred == 0 && preferred <= free_sms_ &&
                shape.threads % 32 == 0 && shape.shared_bytes <= 1024 * chip.traits.arch->shared_kib,
            "a launch has a bad shape");
    for (int first = 0; first < shape.blocks; first += preferred) {
      const int size = chip.random() % 2 == 0 ? preferred : shape.cluster;
      for (int block = first; block < first + preferred; block += size) waiting_.push_back({block, size});
    }
    std::ranges::shuffle(waiting_, chip.random);
  }

  void run() {
    start_clusters();
    while (!events_.empty()) {
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    }
    require(live_blocks_ == 0, "deadlock");
  }

  void after(u64 delay, Task task) { events_.emplace(now_ + delay, std::move(task)); }

  void make_ready(Thread& thread) {
    Block& block = *thread.block;
    const u32 index = thread.index / 32;
    Warp& warp = block.warps[index];
    if (warp.ready == 0) warp.pace.later([&block, index] { running->take_turn(block, index); });
    warp.ready |= 1U << thread.index % 32;
  }

  /// The first block of a cluster of that size which will now never start, or −1.
  int cancel(int size) {
    const auto found = std::ranges::find(waiting_, size, &Place::size);
    if (found == waiting_.end()) return -1;
    const int first = found->first;
    waiting_.erase(found);
    ++chip.takeovers;
    return first;
  }

  static inline Grid* running = nullptr;

 private:
  struct Place {
    int first;
    int size;
  };

  void start_clusters() {
    for (; !waiting_.empty() && waiting_.back().size <= free_sms_; waiting_.pop_back()) {
      const auto [first, size] = waiting_.back();
      Cluster& cluster = clusters_.emplace_back(first);
      for (int rank = 0; rank < size; ++rank) start(cluster.blocks.emplace_back(cluster, rank));
    }
  }

  void start(Block& block) {
    --free_sms_;
    ++live_blocks_;
    block.live_threads = chip.launch.threads;
    block.threads.resize(block.live_threads);
    block.warps.resize(block.live_threads / 32);
    block.shared.assign(Block::reserved_bytes + chip.launch.shared_bytes, 0xFF);
    block.unfenced.resize(block.shared.size() / 16 + 1);
    for (u32 index = 0; Thread& thread : block.threads) {
      if (spare_fibers.empty()) spare_fibers.push_back(std::make_unique<Fiber>());
      thread.block = &block;
      thread.index = index++;
      thread.fiber = std::move(spare_fibers.back());
      spare_fibers.pop_back();
      thread.fiber->assign(kernel_);
      make_ready(thread);
    }
  }

  /// Each lane that is ready runs until it has to wait.
  void take_turn(Block& block, u32 warp) {
    const u32 ready = std::exchange(block.warps[warp].ready, 0);
    for (u32 i = 0, first = chip.random(); i < 32; ++i) {
      const u32 lane = (first + i) % 32;
      if ((ready >> lane & 1) == 0) continue;
      chip.running = &block.threads[warp * 32 + lane];
      if (!me().fiber->resume()) continue;
      spare_fibers.push_back(std::move(me().fiber));
      if (--block.live_threads == 0) retire(block);
    }
  }

  void retire(Block& block) {
    require(block.tmem_columns == 0, "tensor memory is not freed");
    for (const auto& [offset, barrier] : block.mbarriers) {
      require(!barrier.unawaited_commit, "a block exits without waiting for a commit");
    }
    block.shared = std::vector<u8>();
    ++free_sms_;
    --live_blocks_;
    start_clusters();
  }

  const Task& kernel_;
  int free_sms_;
  int live_blocks_ = 0;
  std::vector<Place> waiting_;
  std::deque<Cluster> clusters_;
  std::multimap<u64, Task> events_;
  u64 now_ = 0;
};

}  // namespace

void Pace::later(Task task) {
  const u32 bits = chip.random();
  if (sloth_ == 0 || bits % 32 == 0) sloth_ = 1 << chip.random() % 12;
  Grid::running->after(u64{sloth_} * (bits >> 24), std::move(task));
}

void Waiters::sleep() {
  threads_.push_back(&me());
  me().fiber->yield();
}

void Waiters::wake() {
  for (Thread* thread : threads_) Grid::running->make_ready(*thread);
  threads_.clear();
}

u32 Meeting::arrive(std::size_t expected) {
  if (++arrived_ < expected) return round_;
  arrived_ = 0;
  waiters_.wake();
  return round_++;
}

void Mbarrier::signal(int new_arrivals, int expected_bytes) {
  pending -= new_arrivals;
  bytes += expected_bytes;
  require(pending >= 0, "a barrier has too many arrivals");
  if (pending != 0 || bytes != 0) return;
  pending = arrivals;
  phase ^= 1;
  waiters.wake();
}

u32 Block::own_offset(u32 address) const {
  require(address >> rank_shift == rank, "an address is another block's");
  return offset_of(address);
}

u8* Block::at(u32 offset, std::size_t bytes) {
  require(live_threads > 0, "a block is used after it has exited");
  require(offset >= reserved_bytes && offset + bytes <= shared.size() && offset % bytes == 0,
          "a bad address in shared memory");
  return &shared[offset];
}

u8* Block::async_chunk(u32 offset) {
  u8* chunk = at(offset, 16);
  require(unfenced[offset / 16] == 0, "shared memory is handed to an asynchronous unit without a fence");
  return chunk;
}

Mbarrier& Block::mbarrier(u32 offset) {
  at(offset, 8);
  const auto found = mbarriers.find(offset);
  require(found != mbarriers.end(), "a barrier is not initialized");
  return found->second;
}

Block& Cluster::block(u32 rank) {
  require(rank < blocks.size(), "a rank lies outside the cluster");
  return blocks[rank];
}

void run_grid(const runtime::LaunchShape& shape, const Task& kernel) {
  chip.launch = shape;
  Grid grid(shape, kernel);
  Grid::running = &grid;
  grid.run();
}

void pause() {
  Grid::running->make_ready(me());
  me().fiber->yield();
}

const Lanes& meet(u64 value) {
  Warp& warp = my_block().warps[me().index / 32];
  Lanes& values = warp.values[warp.meeting.round() % 2];
  values[me().index % 32] = value;
  warp.meeting.wait(warp.meeting.arrive(32));
  return values;
}

const u8* shared_to_read(u32 address, std::size_t bytes) {
  return my_block().at(my_block().own_offset(address), bytes);
}

u8* shared_to_write(u32 address, std::size_t bytes) {
  const u32 offset = my_block().own_offset(address);
  u8* memory = my_block().at(offset, bytes);
  me().unfenced.push_back(offset / 16);
  ++my_block().unfenced[offset / 16];
  return memory;
}

void fence_async_proxy() {
  for (const u32 chunk : me().unfenced) --my_block().unfenced[chunk];
  me().unfenced.clear();
}

void launch_dependents() {
  if (!std::exchange(my_block().lets_next_grid_start, true)) ++chip.early_starts;
}

void try_cancel(u32 reply, u32 barrier) {
  Cluster& cluster = my_block().cluster;
  require(chip.traits.arch->launch_control && !cluster.refused, "a cluster asks again after a refusal");
  const int first = Grid::running->cancel(static_cast<int>(cluster.blocks.size()));
  for (Block& block : cluster.blocks) {
    block.tma.later([&block, first, to = my_block().own_offset(reply), at = my_block().own_offset(barrier)] {
      require(!block.lets_next_grid_start, "launch control is at work after the next grid may start");
      std::memcpy(block.async_chunk(to), &first, sizeof first);
      block.mbarrier(at).signal(0, -16);
    });
  }
}

int read_reply(u32 reply) {
  int first = 0;
  std::memcpy(&first, shared_to_write(reply, 16), sizeof first);  // the next reply needs a fence after this read too
  my_block().cluster.refused = my_block().cluster.refused || first < 0;
  return first;
}

}  // namespace samebits::emulated
