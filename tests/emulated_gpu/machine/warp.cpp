#include "machine/warp.h"

#include <algorithm>

#include "machine/block.h"

namespace samebits::emulated {

Warp::Warp(Block& block, int index)
    : block(block),
      index(index),
      rows(block.launch.program.registers.rows),
      local(u64{warp_size} * block.launch.program.resources.local_bytes),
      program_(block.launch.program) {
  fill_with_garbage(rows.data(), rows.size() * sizeof(Lanes), block.launch.seed);
  for (const Constant& constant : program_.registers.constants) {
    broadcast(constant.row, all_lanes, static_cast<u32>(constant.value));
    broadcast(constant.row + 1, all_lanes, constant.value >> 32);
  }
}

void Warp::restart() {
  const u64 threads = block.launch.threads.count() - u64{warp_size} * index;
  live = threads >= warp_size ? all_lanes : (1U << threads) - 1;
  early = block.launch.overlap.previous != nullptr ? live : 0;
  paths_ = {{0, live}};
  for (Copies& own : copies) own.pending.clear();
  fill_with_garbage(local.data(), local.size(), block.garbage);
  set_special_registers();
}

void Warp::set_special_registers() {
  const Launch& launch = block.launch;
  const Extents place = launch.blocks.coordinates(block.index);
  for (u32 lane = 0; lane < warp_size; ++lane) {
    const Extents thread = launch.threads.coordinates(index * warp_size + lane);
    const u32 own = 1U << lane;
    // clang-format off
    const std::array<u32, special_registers.size()> values = {
        0, program_.resources.dynamic_start(),
        thread.x, thread.y, thread.z, launch.threads.x, launch.threads.y, launch.threads.z,
        place.x, place.y, place.z, launch.blocks.x, launch.blocks.y, launch.blocks.z,
        lane, static_cast<u32>(index), own, own - 1, 2 * own - 1, ~(2 * own - 1), ~(own - 1),
        warp_size, launch.dynamic_shared_bytes};
    // clang-format on
    for (std::size_t i = 0; i < values.size(); ++i) set<u64>(2 * i, static_cast<int>(lane), values[i]);
  }
}

bool Warp::run(i64 budget) try {
  wake(State::spinning);
  while (budget > 0) {
    const auto ready = std::ranges::find(paths_, State::ready, &Path::state);
    if (barrier != nullptr || ready == paths_.end()) return false;
    const Path path = *ready;
    paths_.erase(ready);
    budget -= follow(path);
  }
  return true;
} catch (const Fault& error) {
  fault("warp ", index, " of block ", block.index, " ", error.what(), ", at ", program_.quote(program_.code[pc_].line));
}

void Warp::add(const Path& path) {
  if (path.lanes == 0) return;
  const auto next = std::ranges::find_if(paths_, [&](const Path& other) { return other.pc >= path.pc; });
  if (next == paths_.end() || next->pc != path.pc) return void(paths_.insert(next, path));
  *next = {path.pc, next->lanes | path.lanes, path.state == State::spinning ? State::spinning : State::ready};
}

/// Runs a path until it meets another or changes course. Returns the number of instructions.
int Warp::follow(const Path& path) {
  const auto ahead = std::ranges::find_if(paths_, [&](const Path& other) { return other.pc > path.pc; });
  const int meeting = ahead != paths_.end() ? ahead->pc : -1;
  const Instruction* code = program_.code.data();
  for (int pc = path.pc; pc != meeting; ++pc) {
    const Instruction& instruction = code[pc];
    const Mask active =
        path.lanes & (instruction.guard != 0 ? where(instruction.guard, instruction.guard_negated) : all_lanes);
    if (active == 0) continue;
    pc_ = pc;
    if (instruction.flow != Flow::plain) {
      steer(instruction, path.lanes, active);
      return pc + 1 - path.pc;
    }
    instruction.run(*this, instruction, active);
  }
  add({meeting, path.lanes});
  return meeting - path.pc;
}

void Warp::steer(const Instruction& instruction, Mask lanes, Mask active) {
  if (instruction.flow == Flow::branch) {
    const int target = instruction.offsets[0];
    const bool spins = target <= pc_ && polled;
    if (spins) polled = false;
    add({target, active, spins ? State::spinning : State::ready});
    return add({pc_ + 1, lanes & ~active});
  }
  if (instruction.flow == Flow::exit) {
    live &= ~active;
    wake(State::converging);
    add({pc_ + 1, lanes & ~active});
    if (live == 0) block.retire(*this);
    return;
  }
  const Mask absent = members(instruction, active) & live & ~lanes;
  if (absent != 0 && !(instruction.flow == Flow::warp_barrier && meet_at_warp_barriers(absent))) {
    return add({pc_, lanes, State::converging});
  }
  if (instruction.flow == Flow::aligned && active != live) fault("runs an aligned instruction in only some lanes");
  instruction.run(*this, instruction, active);
  add({pc_ + 1, lanes});
}

Mask Warp::members(const Instruction& instruction, Mask active) const {
  if (instruction.flow == Flow::aligned) return all_lanes;
  const Lanes& masks = rows[instruction.operands[instruction.modes.count - 1]];
  Mask named = 0;
  Mask naming_themselves = 0;
  for (int lane = 0; lane < warp_size; ++lane) {
    named |= masks.of[lane] & -(active >> lane & 1);
    naming_themselves |= masks.of[lane] & 1U << lane;
  }
  if ((active & ~naming_themselves) != 0) fault("has a lane that is not in its own member mask");
  return named;
}

/// If the absent lanes all wait at other warp barriers, they pass those.
bool Warp::meet_at_warp_barriers(Mask absent) {
  const auto waits = [&](const Path& path) {
    return path.state == State::converging && program_.code[path.pc].flow == Flow::warp_barrier &&
           (path.lanes & absent) != 0;
  };
  std::vector<Path> waiting;
  std::ranges::copy_if(paths_, std::back_inserter(waiting), waits);
  Mask found = 0;
  for (const Path& path : waiting) found |= path.lanes;
  if ((absent & ~found) != 0) return false;
  std::erase_if(paths_, waits);
  for (const Path& path : waiting) add({path.pc + 1, path.lanes});
  return true;
}

void Warp::wake(State state) {
  for (Path& path : paths_) {
    if (path.state == state) path.state = State::ready;
  }
}

std::string Warp::whereabouts() const {
  if (barrier != nullptr) return "waits at " + program_.quote(barrier->line);
  std::string text;
  for (const Path& path : paths_) {
    text += text.empty() ? "" : ", and ";
    text += path.state == State::converging ? "waits for its other lanes at " : "spins at ";
    text += program_.quote(program_.code[path.pc].line);
  }
  return text;
}

}  // namespace samebits::emulated
