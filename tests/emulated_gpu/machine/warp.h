#pragma once

#include <bit>

#include "machine/program.h"

namespace samebits::emulated {

class Block;

struct alignas(64) Lanes {
  u32 of[warp_size];
};

inline void for_each_lane(Mask lanes, const auto& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

/// A cp.async that has not landed.
struct Copy {
  u32 offset;
  u32 bytes;
  u32 group;
  std::array<u8, 16> data;
};

/// One thread's copies, in the order of their issue.
struct Copies {
  std::vector<Copy> pending;
  u32 committed = 0;  // groups
  u64 landed = 0;     // copies
};

/// Lanes that have diverged form paths. The one with the lowest program counter runs, which lets them meet again.
class Warp {
 public:
  Warp(Block& block, int index);

  Block& block;
  const int index;
  std::vector<Lanes> rows;
  std::vector<u8> local;
  std::array<Copies, warp_size> copies;
  Mask live = 0;
  /// The lanes that have yet to wait for the previous kernel.
  Mask early = 0;
  /// The block's barrier that it waits at.
  const Instruction* barrier = nullptr;
  /// It has looked at something that another thread may change, so its next loop may be a spin.
  bool polled = false;

  /// Starts on the block's current index.
  void restart();
  /// Runs about that many instructions. Returns false if it stopped earlier, to wait or for good.
  bool run(i64 budget);
  /// For a message.
  [[nodiscard]] std::string whereabouts() const;

  template <class T>
  [[nodiscard]] T get(Row row, int lane) const {
    const u32 low = rows[row].of[lane];
    if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(u64{rows[row + 1].of[lane]} << 32 | low);
    else if constexpr (std::is_same_v<T, float>)
      return std::bit_cast<float>(low);
    else
      return static_cast<T>(low);
  }

  template <class T>
  void set(Row row, int lane, T value) {
    rows[row].of[lane] = low_word(value);
    if constexpr (sizeof(T) == 8) rows[row + 1].of[lane] = std::bit_cast<u64>(value) >> 32;
  }

  /// Sets a row in some lanes.
  void set(Row row, Mask lanes, const Lanes& values) {
    Lanes& to = rows[row];
    if (lanes == all_lanes) return void(to = values);
    for (int lane = 0; lane < warp_size; ++lane) {
      const u32 chosen = -(lanes >> lane & 1);
      to.of[lane] = (values.of[lane] & chosen) | (to.of[lane] & ~chosen);
    }
  }

  void broadcast(Row row, Mask lanes, u32 value) {
    Lanes values;
    for (u32& word : values.of) word = value;
    set(row, lanes, values);
  }

  /// The lanes in which a predicate holds.
  [[nodiscard]] Mask where(Row predicate, bool negated) const {
    Mask lanes = 0;
    for (int lane = 0; lane < warp_size; ++lane) lanes |= (rows[predicate].of[lane] & 1) << lane;
    return negated ? ~lanes : lanes;
  }

  template <class T>
  static u32 low_word(T value) {
    if constexpr (sizeof(T) == 8)
      return static_cast<u32>(std::bit_cast<u64>(value));
    else if constexpr (std::is_same_v<T, float>)
      return std::bit_cast<u32>(value);
    else
      return static_cast<u32>(value);
  }

 private:
  enum class State : u8 { ready, spinning, converging };

  struct Path {
    int pc;
    Mask lanes;
    State state = State::ready;
  };

  void set_special_registers();
  void add(const Path& path);
  int follow(const Path& path);
  void steer(const Instruction& instruction, Mask lanes, Mask active);
  [[nodiscard]] Mask members(const Instruction& instruction, Mask active) const;
  bool meet_at_warp_barriers(Mask absent);
  void wake(State state);

  const Program& program_;
  std::vector<Path> paths_;  // by rising program counter
  int pc_ = 0;
};

}  // namespace samebits::emulated
