// Exchanges between the lanes of a warp. The last operand names the lanes that take part.
#include "instructions/lanewise.h"

namespace samebits::emulated {
namespace {

constexpr u32 undefined = 0x7FFF7FFF;

Mask members_of(const Warp& warp, const Instruction& instruction, Mask lanes, int lane) {
  return warp.get<u32>(instruction.operands[instruction.modes.count - 1], lane) & lanes;
}

enum class Shuffle : u8 { up, down, butterfly, index };

template <Shuffle Kind>
void shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  const bool has_predicate = instruction.modes.count == 6;
  const Row* sources = &instruction.operands[has_predicate ? 2 : 1];
  Lanes values;
  Lanes in_range;
  for (int lane = 0; lane < warp_size; ++lane) {
    const int b = warp.get<int>(sources[1], lane) & 31;
    const int c = warp.get<int>(sources[2], lane);
    const int segment = c >> 8 & 31;
    const int bound = (lane & segment) | (c & 31 & ~segment);
    const int wanted = Kind == Shuffle::up          ? lane - b
                       : Kind == Shuffle::down      ? lane + b
                       : Kind == Shuffle::butterfly ? lane ^ b
                                                    : (lane & segment) | (b & ~segment);
    const bool valid = Kind == Shuffle::up ? wanted >= bound : wanted <= bound;
    const int source = valid ? wanted : lane;
    const u32 value = warp.get<u32>(sources[0], source);
    values.of[lane] = (members_of(warp, instruction, lanes, lane) >> source & 1) != 0 ? value : undefined;
    in_range.of[lane] = valid;
  }
  warp.set(instruction.operands[0], lanes, values);
  if (has_predicate) warp.set(instruction.operands[1], lanes, in_range);
}

void vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask votes = warp.where(instruction.operands[1], instruction.modes.negated);
  for_each_lane(lanes, [&](int lane) {
    const Mask members = members_of(warp, instruction, lanes, lane);
    const Mask ayes = votes & members;
    const u32 results[] = {ayes == members, ayes != 0, ayes == members || ayes == 0, ayes};
    warp.set(instruction.operands[0], lane, results[instruction.modes.variant]);
  });
}

template <class T>
void match_any(Warp& warp, const Instruction& instruction, Mask lanes) {
  Lanes peers = {};
  for_each_lane(lanes, [&](int lane) {
    const T own = warp.get<T>(instruction.operands[1], lane);
    for (int other = 0; other < warp_size; ++other) {
      peers.of[lane] |= u32{warp.get<T>(instruction.operands[1], other) == own} << other;
    }
    peers.of[lane] &= members_of(warp, instruction, lanes, lane);
  });
  warp.set(instruction.operands[0], lanes, peers);
}

template <class T>
void reduce(Warp& warp, const Instruction& instruction, Mask lanes) {
  while (lanes != 0) {
    const Mask members = members_of(warp, instruction, lanes, std::countr_zero(lanes));
    T total = warp.get<T>(instruction.operands[1], std::countr_zero(members));
    for_each_lane(members & (members - 1), [&](int lane) {
      const T x = warp.get<T>(instruction.operands[1], lane);
      const T results[] = {total + x, lesser(total, x), greater(total, x), total & x, total | x, total ^ x};
      total = results[instruction.modes.variant];
    });
    warp.broadcast(instruction.operands[0], members, total);
    lanes &= ~members;
  }
}

/// PTX doesn't say which lane leads. Here it is the last, which shows code that takes it to be the first.
void elect(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const int leader = 31 - std::countl_zero(members_of(warp, instruction, lanes, lane));
    warp.set(instruction.operands[0], lane, leader);
    warp.set(instruction.operands[1], lane, lane == leader);
  });
}

void active_mask(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.broadcast(instruction.operands[0], lanes, lanes);
}

}  // namespace

Handler decode_collective(Decoder& d) {
  if (d.name == "activemask") return active_mask;
  if (!d.take("sync")) return nullptr;
  d.instruction.flow = Flow::collective;
  if (d.name == "elect") return elect;
  if (d.name == "match" && d.take("any")) return d.modes.type.bits == 64 ? match_any<u64> : match_any<u32>;
  if (d.name == "shfl") {
    using enum Shuffle;
    constexpr Handler shuffles[] = {nullptr, shuffle<up>, shuffle<down>, shuffle<butterfly>, shuffle<index>};
    return shuffles[1 + d.take_one_of({"up", "down", "bfly", "idx"})];
  }
  if (d.name == "vote") {
    d.modes.variant = d.take_one_of({"all", "any", "uni", "ballot"});
    return vote;
  }
  if (d.name != "redux" || !d.modes.type.is_integer()) return nullptr;
  d.modes.variant = d.take_one_of({"add", "min", "max", "and", "or", "xor"});
  return d.modes.type.is_signed() ? reduce<int> : reduce<u32>;
}

}  // namespace samebits::emulated
