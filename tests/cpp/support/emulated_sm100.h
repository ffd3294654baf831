// One Blackwell SM, on the host, after the PTX manual. It stands in for src/device/ptx/, so a kernel's own source runs
// on it.
//
// Each thread is a fiber, and warps advance in a seeded random order at very unequal speeds. Copies and products end at
// random later times, and read their operands only then; until then their destination is garbage. So a stage that is
// read or reused early changes the result. A deadlock, a missing fence or a lane out of reach throws `Fault`.
//
// It shares no arithmetic with the kernels' layouts and descriptors. It doesn't model the tensor core's rounding, the
// approximate units, registers or clusters.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/base.h"
#include "common/e8m0.h"
#include "cpu/formats.h"

namespace samebits::emulated {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// What the emulator keeps in a `TensorMap`.
struct Boxes {
  View4 view;
  std::array<int, 4> box;
};

struct TensorScales {
  u32 a, b, a_byte, b_byte;
};

struct Index {
  u32 x = 0;
};

class Sm {
 public:
  using Task = std::function<void()>;
  using Lanes = std::array<u64, 32>;

  struct Thread {
    ucontext_t context;
    std::function<bool()> ready;  // empty once it has exited
    std::vector<Task> loads;      // of tensor memory, until it waits for them
    std::vector<Task> stores;
    u32 meetings = 0;
    bool owes_fence_after = false;
    bool owes_fence_before = false;
    bool owes_proxy_fence = false;
  };

  struct Barrier {
    int arrivals;
    int pending;
    int bytes = 0;
    u32 phase = 0;
  };

  std::mt19937 random;
  Index thread_index, block_index, blocks;
  std::vector<u8> shared;
  std::vector<u32> tensor;
  u32 tensor_columns = 0;  // allocated
  std::map<u32, Barrier> barriers;
  std::function<int(u32 barrier, int arrivals)> miscount;  // plants a fault
  std::deque<Task> copies;                                 // end in any order
  std::deque<Task> products;                               // and commits
  int fused_loads = 0;

  void run_block(int threads, int shared_bytes, const Task& kernel) {
    shared.assign(shared_bytes, 0xFF);
    tensor.assign(std::size_t{128} * 512, ~0U);
    tensor_columns = at_block_barrier_ = 0;
    barriers.clear();
    copies.clear();
    products.clear();
    kernel_ = &kernel;
    threads_ = std::vector<Thread>(threads);
    warps_.assign(threads / 32, {});
    for (char* stack = stacks_.get(); Thread& thread : threads_) {
      getcontext(&thread.context);
      thread.context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = stack_bytes};
      thread.context.uc_link = &scheduler_;
      thread.ready = [] { return true; };
      makecontext(&thread.context, enter, 0);
      stack += stack_bytes;
    }
    schedule();
    if (!copies.empty() || !products.empty()) throw Fault("the block exits with work in flight");
    if (tensor_columns != 0) throw Fault("tensor memory is not freed");
  }

  Thread& me() { return threads_[thread_index.x]; }

  void require(bool holds, const char* fault) {
    if (holds) return;
    if (!in_thread_) throw Fault(fault);
    fault_ = fault;
    wait([] { return false; });
  }

  void wait(std::function<bool()> ready) {
    me().ready = std::move(ready);
    swapcontext(&me().context, &scheduler_);
  }

  /// Waits for the whole warp, and returns each lane's value.
  const Lanes& meet(u64 value = 0) {
    Warp& warp = warps_[thread_index.x / 32];
    const u32 meeting = ++me().meetings;
    warp.values[meeting % 2][thread_index.x % 32] = value;
    if (++warp.met < 32 * meeting) wait([&warp, meeting] { return warp.met >= 32 * meeting; });
    return warp.values[meeting % 2];
  }

  void sync_block() {
    check_handover();
    const std::size_t goal = round_up(++at_block_barrier_, threads_.size());
    wait([this, goal] { return at_block_barrier_ >= goal; });
    me().owes_fence_after = true;
  }

  void check_handover() {
    require(!me().owes_fence_before, "tensor memory is handed over without a fence");
    require(!me().owes_proxy_fence, "shared memory is handed to the tensor core without a fence");
  }

  Barrier& barrier(u32 address) {
    require(barriers.contains(address), "a barrier is not initialized");
    return barriers.at(address);
  }

  void signal(u32 address, int arrivals, int bytes) {
    Barrier& state = barrier(address);
    state.pending -= arrivals;
    state.bytes += bytes;
    require(state.pending >= 0, "a barrier has too many arrivals");
    if (state.pending == 0 && state.bytes == 0) state = {state.arrivals, state.arrivals, 0, state.phase ^ 1};
  }

  u8* at(u32 address, std::size_t bytes) {
    require(address + bytes <= shared.size() && address % bytes == 0, "a bad address in shared memory");
    return &shared[address];
  }

  /// Bits 7 and up of an address pick the 16-byte chunk's place in its row.
  static u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

  u32* cells(u32 address, u32 lane, u32 count) {
    lane += address >> 16;
    require(lane < 128 && (address & 0xFFFF) + count <= tensor_columns, "a bad address in tensor memory");
    return &tensor[lane * 512 + (address & 0xFFFF)];
  }

  /// This thread's cells in a load or store of shape 32x32b.
  u32* own_cells(u32 address, u32 count) {
    require(meet(address)[0] == address, "a warp's lanes name different addresses");
    require(address >> 16 == thread_index.x / 32 % 4 * 32, "a warp reaches for another's lanes");
    require(!me().owes_fence_after, "tensor memory is used without a fence");
    me().owes_fence_before = true;
    return cells(address, thread_index.x % 32, count);
  }

  void copy_box(u32 to, const Boxes& map, const std::array<int, 4>& origin, u32 signalled) {
    const u32 size = size_of(map.view.dtype);
    const u32 width = map.box[3] * size;
    const u32 rows = map.box[0] * map.box[1] * map.box[2];
    require(to % (8 * width) == 0 && to + rows * width <= shared.size(), "a box is misplaced");
    std::fill_n(&shared[to], rows * width, 0xFF);
    copies.emplace_back([=, this] {
      for (u32 element = 0; element < rows * map.box[3]; ++element) {
        i64 offset = 0;
        bool inside = true;
        for (u32 axis = 4, rest = element; axis-- > 0; rest /= map.box[axis]) {
          const i64 index = i64{origin[axis]} + rest % map.box[axis];
          inside = inside && 0 <= index && index < map.view.shape[axis];
          offset += index * map.view.stride[axis];
        }
        u8* target = &shared[swizzled(to + element * size, width)];
        for (u32 i = 0; i < size; ++i)
          target[i] = inside ? static_cast<const u8*>(map.view.data)[offset * size + i] : 0;
      }
      signal(signalled, 0, -static_cast<int>(rows * width));
    });
  }

  /// `tcgen05.cp.32x128b.warpx4`, with no swizzle.
  void copy_to_every_warp(u32 to, u64 from) {
    require(!me().owes_fence_after && from >> 46 == 1, "a copy to tensor memory lacks a fence, or is swizzled");
    for (u32 lane = 0; lane < 128; ++lane) std::fill_n(cells(to, lane, 4), 4, ~0U);
    products.emplace_back([=, this] {
      for (u32 lane = 0; lane < 128; ++lane) {
        std::memcpy(cells(to, lane, 4), at(field(from, 0) + lane % 32 / 8 * field(from, 32) + lane % 8 * 16, 16), 16);
      }
    });
  }

  /// `tcgen05.mma` of kind f16, f8f6f4 or mxf8f6f4, with M = 128. `a` is a descriptor, or else an address in tensor
  /// memory.
  void multiply(u32 d, u64 a, bool a_in_tensor, u64 b, u32 instruction, bool fp8, bool accumulate,
                std::optional<TensorScales> scales = {}) {
    using enum DType;
    const u32 n = (instruction >> 17 & 63) * 8;
    require((instruction >> 24 & 31) == 8, "a product has not 128 rows");
    require(scales ? (instruction >> 23 & 1) == 1 : (instruction >> 4 & 3) == 1, "not E8M0 scales, or not FP32 sums");
    require(!me().owes_fence_after, "a product is issued without a fence");
    for (u32 row = 0; row < 128 && !accumulate; ++row) std::fill_n(cells(d, row, n), n, ~0U);
    products.emplace_back([=, this] {
      const auto type = [&](int bit) {
        return (instruction >> bit & 7) == 0 ? (fp8 ? e4m3 : f16) : (fp8 ? e5m2 : bf16);
      };
      const auto scale = [&](u32 TensorScales::* which, int bit, u32 index) {
        if (!scales) return 1.0F;
        return e8m0_value(*cells((*scales).*which + index / 32, index, 1) >> 8 * (instruction >> bit & 3) & 0xFF);
      };
      const u32 depth = fp8 ? 32 : 16;
      float right[32][256];
      for (u32 k = 0; k < depth; ++k) {
        for (u32 j = 0; j < n; ++j)
          right[k][j] = element(b, type(10), (instruction >> 16 & 1) != 0, j, k) * scale(&TensorScales::b, 4, j);
      }
      for (u32 row = 0; row < 128; ++row) {
        float sums[256] = {};
        const float row_scale = scale(&TensorScales::a, 29, row);
        if (accumulate) std::memcpy(sums, cells(d, row, n), sizeof(float) * n);
        for (u32 k = 0; k < depth; ++k) {
          const float left = a_in_tensor ? cpu::load(cells(a, row, 8), type(7), k)
                                         : element(a, type(7), (instruction >> 15 & 1) != 0, row, k);
          for (u32 j = 0; j < n; ++j) sums[j] += left * row_scale * right[k][j];
        }
        std::memcpy(cells(d, row, n), sums, sizeof(float) * n);
      }
    });
  }

 private:
  static constexpr std::size_t stack_bytes = 64 << 10;

  struct Warp {
    Lanes values[2];
    u32 met = 0;
  };

  static void enter();
  static u32 field(u64 descriptor, int bit) { return static_cast<u32>(descriptor >> bit & 0x3FFF) * 16; }

  /// The manual's canonical layouts with a swizzle, K-major and MN-major.
  float element(u64 descriptor, DType type, bool mn_major, u32 mn, u32 k) {
    require((descriptor >> 46 & 0x7FFF) == 1 && descriptor >> 62 != 0 && (descriptor >> 61 & 1) == 0,
            "a bad descriptor");
    const u32 width = 256 >> (descriptor >> 62);
    const u32 row = mn_major ? k : mn;
    const u32 byte = (mn_major ? mn : k) * size_of(type);
    const u32 address = field(descriptor, 0) + row / 8 * field(descriptor, 32) + row % 8 * width +
                        byte / width * field(descriptor, 16) + byte % width;
    return cpu::load(at(swizzled(address, width), size_of(type)), type, 0);
  }

  /// The actors are the warps, the TMA unit and the tensor core. The first in a weighted shuffle that can move, does.
  void schedule() {
    std::vector<std::pair<double, std::size_t>> order(warps_.size() + 2);
    std::vector<double> speeds(order.size());
    for (int step = 0;; ++step) {
      for (std::size_t actor = 0; actor < order.size(); ++actor) {
        if (step % 256 == 0) speeds[actor] = 1 << random() % 12;
        order[actor] = {std::exponential_distribution(speeds[actor])(random), actor};
      }
      std::ranges::sort(order);
      if (std::ranges::none_of(order, [&](const auto& entry) { return move(entry.second); })) throw Fault("deadlock");
      if (std::ranges::none_of(threads_, [](const Thread& thread) { return bool{thread.ready}; })) return;
    }
  }

  bool move(std::size_t actor) {
    if (actor >= warps_.size()) {
      std::deque<Task>& tasks = actor == warps_.size() ? copies : products;
      if (tasks.empty()) return false;
      if (&tasks == &copies) std::swap(tasks.front(), tasks[random() % tasks.size()]);
      tasks.front()();
      tasks.pop_front();
      return true;
    }
    bool moved = false;
    for (u32 i = 0, turn = random(); i < 32; ++i) {
      thread_index.x = actor * 32 + (turn + i) % 32;
      if (!me().ready || !me().ready()) continue;
      moved = in_thread_ = true;
      swapcontext(&scheduler_, &me().context);
      in_thread_ = false;
      if (fault_ != nullptr) throw Fault(std::exchange(fault_, nullptr));
    }
    return moved;
  }

  std::unique_ptr<char[]> stacks_ = std::make_unique_for_overwrite<char[]>(1024 * stack_bytes);
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  ucontext_t scheduler_;
  const Task* kernel_ = nullptr;
  std::size_t at_block_barrier_ = 0;
  bool in_thread_ = false;
  const char* fault_ = nullptr;
};

inline Sm sm;

inline void Sm::enter() {
  (*sm.kernel_)();
  sm.me().ready = nullptr;
}

}  // namespace samebits::emulated
