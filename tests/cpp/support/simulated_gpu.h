// Runs the roles of Blackwell's GEMM (sm100_protocol.h) on the host. Each warp is a fiber, and each copy, product,
// commit and reply is an event that happens some time after it is issued. A seed picks the order of all these, and
// which clusters have the preferred shape. Memory holds labels in place of numbers, which every reader checks.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ops/gemm/sm100_plan.h"

namespace samebits::test {

namespace sm100 = ops::gemm::sm100;
using ops::gemm::Tile;
using sm100::Barrier;

class SimulatedGpu {
 public:
  /// `arrivals(barrier, cluster_size)` is what each barrier is initialized with.
  SimulatedGpu(const sm100::Plan& plan, int sms, unsigned seed, std::function<int(Barrier, int)> arrivals)
      : plan_(plan), protocol_(plan.config.protocol()), arrivals_(std::move(arrivals)), free_sms_(sms), random_(seed) {
    const runtime::LaunchShape launch = plan.launch();
    const int preferred = std::max(launch.preferred_cluster, launch.cluster);
    for (int first = 0; first < launch.blocks; first += preferred) {
      const int size = below(2) == 0 ? preferred : launch.cluster;
      for (int block = first; block < first + preferred; block += size) waiting_.push_back({block, size});
    }
    std::ranges::shuffle(waiting_, random_);
  }

  /// The first thing that went wrong, or nothing.
  std::string run() {
    while (fault_.empty() && (!waiting_.empty() || !running_.empty())) {
      while (!waiting_.empty() && waiting_.back().size <= free_sms_) start_cluster();
      if (!step()) return "deadlock";
      running_.remove_if([&](const Cluster& cluster) { return retire(cluster); });
    }
    return fault_;
  }

  std::vector<Tile> finished;
  int takeovers = 0;

 private:
  using Label = std::array<int, 3>;  // the matrix, its first row, and the block of K
  using Event = std::function<void()>;

  struct Phases {
    int count = 0;
    int pending = 0;
    int bytes = 0;
    u32 parity = 0;

    void update(int arrivals, int expected_bytes) {
      pending -= arrivals;
      bytes += expected_bytes;
      if (pending != 0 || bytes != 0) return;
      pending = count;
      parity ^= 1;
    }
  };

  struct Stage {
    std::array<std::array<Label, 4>, 2> slices = {};                      // of `a`, and of `b`
    std::array<std::array<int, 2>, sm100::preparer_warps> prepared = {};  // for which tile, from 1, and block of K
  };

  struct Block {
    std::array<std::array<Phases, sm100::max_slots>, sm100::barrier_kinds> barriers;
    std::array<Stage, sm100::max_slots> stages;
    std::array<std::array<int, 3>, sm100::max_slots> sums = {};  // a tile, and the blocks of K from and up to
    std::deque<Tile> mail;
    std::deque<int> mail_reads;
    std::deque<Event> tensor_core;  // in order
    int reply = 0;

    Phases& at(Barrier kind, int slot) { return barriers.at(static_cast<int>(kind)).at(slot); }
  };

  struct Place {
    int first;
    int size;
  };
  struct Cluster;

  /// The protocol's `Machine`.
  struct Warp {
    SimulatedGpu& gpu;
    Cluster& cluster;
    int own_rank;
    int index;  // the loader, the multiplier, the finishers, the preparers
    int sloth;  // it takes one in so many of its turns
    std::function<bool()> ready = [] { return true; };
    int tile_number = 0;
    ucontext_t context = {};
    std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(stack_bytes);

    [[nodiscard]] sm100::Protocol protocol() const { return gpu.protocol_; }
    [[nodiscard]] int rank() const { return own_rank; }
    [[nodiscard]] int block() const { return cluster.place.first + own_rank; }
    [[nodiscard]] int cluster_size() const { return cluster.place.size; }
    [[nodiscard]] Block& own() const { return cluster.blocks.at(own_rank); }
    [[nodiscard]] int read_reply() const { return own().reply; }

    void pause(std::function<bool()> until = [] { return true; }) {
      ready = std::move(until);
      swapcontext(&context, &gpu.scheduler_);
    }
    void wait(Barrier kind, int slot, u32 parity) {
      pause([&phases = own().at(kind, slot), parity] { return phases.parity != parity; });
    }
    void expect(Barrier kind, int slot, int bytes) {
      pause();
      own().at(kind, slot).update(1, bytes);
    }
    void arrive(Barrier kind, int slot, int rank) {
      pause();
      cluster.blocks.at(rank).at(kind, slot).update(1, 0);
    }
    void commit(Barrier kind, int slot, u16 ranks) const {
      own().tensor_core.emplace_back(
          [=, &c = cluster] { c.later(ranks, [=, &c](int rank) { c.blocks.at(rank).at(kind, slot).update(1, 0); }); });
    }
    void ask_for_cluster() const { gpu.answer(cluster); }

    void send(const Tile& tile) {
      pause([this] {
        const std::deque<int>& reads = own().mail_reads;
        return reads.size() < core::mailbox_slots ||
               reads[reads.size() - core::mailbox_slots] == protocol().mail_readers();
      });
      own().mail.push_back(tile);
      own().mail_reads.push_back(0);
    }
    void send_end() { send({0, 0, 0, 0, 0, 0, -1, 0}); }
    void follow(const auto& visit) {
      for (tile_number = 1;; ++own().mail_reads[tile_number++ - 1]) {
        pause([this] { return std::ssize(own().mail) >= tile_number; });
        const Tile& tile = own().mail[tile_number - 1];
        if (tile.k_blocks < 0) return;
        visit(tile, tile.k_blocks);
      }
    }
  };

  struct Cluster {
    Place place;
    std::vector<Block> blocks;
    std::deque<Warp> warps = {};
    std::vector<Event> events = {};  // in any order
    int live_warps = 0;
    bool refused = false;

    void later(u32 ranks, const std::function<void(int)>& event) {
      for (int rank = 0; ranks >> rank != 0; ++rank) {
        if ((ranks >> rank & 1) != 0) events.emplace_back([event, rank] { event(rank); });
      }
    }
  };

  static constexpr std::size_t stack_bytes = 96 << 10;
  static inline Warp* resumed = nullptr;

  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  void require(bool holds, const char* otherwise) {
    if (!holds && fault_.empty()) fault_ = otherwise;
  }

  static void start_fiber(Warp& warp) {
    getcontext(&warp.context);
    warp.context.uc_stack = {.ss_sp = warp.stack.get(), .ss_flags = 0, .ss_size = stack_bytes};
    makecontext(&warp.context, [] { resumed->gpu.run_role(*resumed); }, 0);
  }

  void start_cluster() {
    const Place place = waiting_.back();
    waiting_.pop_back();
    free_sms_ -= place.size;
    Cluster& cluster = running_.emplace_back(Cluster{place, std::vector<Block>(place.size)});
    for (int rank = 0; rank < place.size; ++rank) {
      for (int kind = 0; kind < sm100::barrier_kinds; ++kind) {
        const int count = arrivals_(static_cast<Barrier>(kind), place.size);
        cluster.blocks[rank].barriers.at(kind).fill({.count = count, .pending = count});
      }
      const int consumer_warps = plan_.config.consumers() * core::warpgroup_warps;
      for (int index = 0; index < 2 + consumer_warps; ++index, ++cluster.live_warps) {
        start_fiber(cluster.warps.emplace_back(Warp{*this, cluster, rank, index, below(6) == 0 ? 40 : 1}));
      }
    }
  }

  /// The kernel ends by synchronizing its cluster, which waits for warps and not for what they have issued.
  bool retire(const Cluster& cluster) {
    if (cluster.live_warps > 0) return false;
    const auto idle = [](const Block& block) { return block.tensor_core.empty(); };
    require(cluster.events.empty() && std::ranges::all_of(cluster.blocks, idle), "a block exited before an arrival");
    free_sms_ += cluster.place.size;
    return true;
  }

  /// Gives some of all that can move a turn. False if nothing can.
  bool step() {
    bool can_move = false;
    const auto moves = [&](bool can, int sloth) {
      can_move = can_move || can;
      return can && below(sloth + 1) == 0;
    };
    for (Cluster& cluster : running_) {
      for (Warp& warp : cluster.warps) {
        if (!moves(warp.ready(), warp.sloth)) continue;
        resumed = &warp;
        swapcontext(&scheduler_, &warp.context);
      }
      for (Block& block : cluster.blocks) {
        if (!moves(!block.tensor_core.empty(), tensor_sloth_)) continue;
        block.tensor_core.front()();
        block.tensor_core.pop_front();
      }
      if (moves(!cluster.events.empty(), 1)) {
        std::swap(cluster.events[below(cluster.events.size())], cluster.events.back());
        cluster.events.back()();
        cluster.events.pop_back();
      }
    }
    return can_move;
  }

  /// Cancels a waiting cluster of the asker's own size.
  void answer(Cluster& cluster) {
    require(!cluster.refused, "a cluster asked again after a refusal");
    const auto found = std::ranges::find(waiting_, cluster.place.size, &Place::size);
    cluster.refused = found == waiting_.end();
    const int first = cluster.refused ? -1 : found->first;
    if (!cluster.refused) {
      waiting_.erase(found);
      ++takeovers;
    }
    cluster.later((1U << cluster.place.size) - 1, [first, &cluster](int rank) {
      cluster.blocks.at(rank).reply = first;
      cluster.blocks.at(rank).at(Barrier::replied, 0).update(0, -sm100::reply_bytes);
    });
  }

  [[nodiscard]] sm100::Share share(int operand, int cluster_size, int rank) const {
    const ops::gemm::ClusterShape preferred = plan_.schedule.preferred.shape;
    const ops::gemm::ClusterShape live = plan_.schedule.fleet(cluster_size).shape;
    return operand == 0 ? sm100::share_of_a(preferred, live, rank)
                        : sm100::share_of_b(preferred, live, rank, protocol_.paired);
  }

  /// What the block `rank` needs of an operand.
  [[nodiscard]] Label label(int operand, const Tile& tile, int rank, int k_block) const {
    const int half = rank % protocol_.pair_size() * plan_.config.b_rows();
    return {tile.inner + 1, operand == 0 ? tile.row : tile.column + half, k_block};
  }

  void load(Warp& warp, const Tile& tile, int k_block, int slot) {
    for (const int operand : {0, 1}) {
      const sm100::Share own = share(operand, warp.cluster_size(), warp.rank());
      const int bytes = (operand == 0 ? plan_.config.a_load().bytes() : plan_.config.b_load_bytes()) / own.slices;
      const Label what = label(operand, tile, warp.rank(), k_block);
      for (int slice = own.first; slice < own.first + own.count; ++slice) {
        warp.cluster.later(own.ranks, [=, this, &blocks = warp.cluster.blocks](int rank) {
          blocks.at(rank).stages.at(slot).slices.at(operand).at(slice) = what;
          blocks.at(protocol_.loads_signal_leader() ? rank & ~1 : rank).at(Barrier::loaded, slot).update(0, -bytes);
        });
      }
    }
  }

  void read_stage(const Cluster& cluster, int rank, int tile_number, int k_block, int slot) {
    const Block& block = cluster.blocks.at(rank);
    if (std::ssize(block.mail) < tile_number) return require(false, "a stage was read before its tile was known");
    for (const int operand : {0, 1}) {
      const Label wanted = label(operand, block.mail[tile_number - 1], rank, k_block);
      for (int slice = 0; slice < share(operand, cluster.place.size, rank).slices; ++slice) {
        require(block.stages.at(slot).slices.at(operand).at(slice) == wanted, "a stage held other operands");
      }
    }
  }

  void multiply(Cluster& cluster, int leader, int tile_number, int k_block, int slot, int buffer, bool accumulate) {
    for (int rank = leader; rank < leader + protocol_.pair_size(); ++rank) {
      read_stage(cluster, rank, tile_number, k_block, slot);
      Block& block = cluster.blocks.at(rank);
      for (const std::array<int, 2>& prepared : block.stages.at(slot).prepared) {
        require(!protocol_.prepared || prepared == std::array{tile_number, k_block}, "a stage was not prepared");
      }
      std::array<int, 3>& sums = block.sums.at(buffer);
      if (!accumulate) sums = {tile_number, k_block, k_block};
      require(sums[0] == tile_number && sums[2]++ == k_block, "a product was added to other sums");
    }
  }

  void run_loader(Warp& warp) {
    const sm100::Work work = {
        plan_.schedule, {sm100::block_m, plan_.config.gemm.out_columns()}, plan_.k_blocks, plan_.launch_control};
    const auto find = [&](int index, ops::gemm::Item& item) {
      item = plan_.schedule.dense_item(index);
      return true;
    };
    sm100::run_loader(warp, work, find,
                      [&](const Tile& tile, int k_block, int slot) { load(warp, tile, k_block, slot); });
  }

  void run_multiplier(Warp& warp) {
    int issued = 0;
    sm100::run_multiplier(warp, [&](int slot, int buffer, bool accumulate) {
      warp.own().tensor_core.emplace_back(
          [=, this, &warp, number = warp.tile_number, k_block = issued++ % plan_.k_blocks] {
            multiply(warp.cluster, warp.rank(), number, k_block, slot, buffer, accumulate);
          });
    });
  }

  void run_finisher(Warp& warp) {
    sm100::Cursor cursor;
    warp.follow([&](const Tile& tile, int k_blocks) {
      int summed = 0;
      sm100::take_sums(warp, cursor, k_blocks, [&](int part, int buffer) {
        warp.pause();
        const auto [number, from, to] = warp.own().sums.at(buffer);
        require(number == warp.tile_number && from == summed && from == part * protocol_.part_stages,
                "a buffer held other sums");
        summed = to;
      });
      require(summed == k_blocks, "sums were taken before they were complete");
      if (warp.index == 2) finished.push_back(tile);
    });
  }

  void run_preparer(Warp& warp, int preparer) {
    sm100::Cursor cursor;
    warp.follow([&](const Tile& /*tile*/, int k_blocks) {
      sm100::prepare_stages(warp, cursor, k_blocks, [&](int k_block, int slot) {
        read_stage(warp.cluster, warp.rank(), warp.tile_number, k_block, slot);
        warp.own().stages.at(slot).prepared.at(preparer) = {warp.tile_number, k_block};
      });
    });
  }

  void run_role(Warp& warp) {
    const int preparer = warp.index - 2 - sm100::finisher_warps;
    if (warp.index == 0) run_loader(warp);
    if (warp.index == 1) run_multiplier(warp);
    if (warp.index > 1) preparer < 0 ? run_finisher(warp) : run_preparer(warp, preparer);
    --warp.cluster.live_warps;
    warp.pause([] { return false; });
  }

  sm100::Plan plan_;
  sm100::Protocol protocol_;
  std::function<int(Barrier, int)> arrivals_;
  int free_sms_;
  std::mt19937 random_;
  int tensor_sloth_ = below(2) == 0 ? 1 : 12;
  std::vector<Place> waiting_;
  std::list<Cluster> running_;
  ucontext_t scheduler_ = {};
  std::string fault_;
};

}  // namespace samebits::test
