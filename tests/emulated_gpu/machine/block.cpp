#include "machine/block.h"

namespace samebits::emulated {
namespace {

int warps_of(const Launch& launch) { return static_cast<int>(ceil_div<u64>(launch.threads.count(), warp_size)); }

u32 shared_bytes_of(const Launch& launch) {
  const Resources& resources = launch.program.resources;
  if (launch.dynamic_shared_bytes == 0) return resources.static_shared_bytes;
  return resources.dynamic_start() - shared_start + launch.dynamic_shared_bytes;
}

}  // namespace

Block::Block(Launch& launch)
    : launch(launch), shared(shared_bytes_of(launch)), races(warps_of(launch), shared.size()), global(launch) {
  for (int i = 0; i < warps_of(launch); ++i) warps.emplace_back(*this, i);
}

void Block::restart(u64 new_index, u64 new_garbage) {
  index = new_index;
  garbage = new_garbage;
  fill_with_garbage(shared.data(), shared.size(), garbage);
  races.restart();
  flags = retired_ = {};
  global.restart(index);
  memory_barriers.clear();
  barriers_ = {};
  running_ = warps.size();
  for (Warp& warp : warps) warp.restart();
}

void Block::retire(const Warp& warp) {
  races.release(warp.index, retired_);
  if (--running_ == 0) global.end();
  launch.progressed = true;
  for (NamedBarrier& barrier : barriers_) {
    if (barrier.arrived > 0) open_if_complete(barrier);
  }
}

void Block::arrive(Warp& warp, u32 id, u32 threads, Mask votes) {
  if (id >= barriers_.size() || threads % warp_size != 0) fault("names barrier ", id, " for ", threads, " threads");
  NamedBarrier& barrier = barriers_[id];
  const auto meant = [&](u32 count) { return count != 0 ? count : warps.size() * warp_size; };
  if (barrier.arrived > 0 && meant(barrier.threads) != meant(threads)) {
    fault("expects ", meant(threads), " threads at barrier ", id, ", where others expect ", meant(barrier.threads));
  }
  barrier.threads = threads;
  ++barrier.arrived;
  if (warp.barrier != nullptr) barrier.waiting |= 1U << warp.index;
  barrier.voters += std::popcount(warp.live);
  barrier.votes += std::popcount(votes & warp.live);
  races.release(warp.index, barrier.clock);
  open_if_complete(barrier);
}

void Block::open_if_complete(NamedBarrier& barrier) {
  if (barrier.arrived < (barrier.threads != 0 ? barrier.threads / warp_size : running_)) return;
  if (barrier.threads == 0) join(barrier.clock, retired_);
  for_each_lane(barrier.waiting, [&](int waiter) {
    Warp& warp = warps[waiter];
    const auto reduction = static_cast<Reduction>(warp.barrier->modes.variant);
    const bool holds = reduction == Reduction::all ? barrier.votes == barrier.voters : barrier.votes > 0;
    if (reduction != Reduction::none) {
      warp.broadcast(warp.barrier->operands[0], warp.live, reduction == Reduction::count ? barrier.votes : u32{holds});
    }
    races.acquire(waiter, barrier.clock);
    warp.barrier = nullptr;
  });
  barrier = {};
}

}  // namespace samebits::emulated
