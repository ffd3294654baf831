// Moves, comparisons and selections. A predicate is the lowest bit of its row.

#include "instructions/lanewise.h"
#include "instructions/rounding.h"

namespace samebits::emulated {
namespace {

/// A comparison is the set of outcomes for which it holds.
enum Outcome : u8 { less = 1, equal = 2, more = 4, unordered = 8 };

template <class T>
u32 compare(Modes modes, T a, T b) {
  u32 outcome = (a < b ? less : 0) | (a == b ? equal : 0) | (a > b ? more : 0);
  if constexpr (std::is_floating_point_v<T>) outcome = outcome == 0 ? u32{unordered} : outcome;
  return (outcome & modes.variant) != 0 ? 1 : 0;
}

template <class T>
Handler comparison(Decoder& d) {
  return each(d, [](Modes modes, T a, T b) { return compare(modes, a, b); });
}

Handler set_predicate(Decoder& d) {
  int outcomes =
      1 + d.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (outcomes == 0) outcomes = 1 + d.take_one_of({"lo", "", "ls", "hi", "", "hs"});
  d.modes.variant = outcomes;
  const Type type = d.modes.type;
  if (type.is_integer()) return with_integer(type, [&]<class T>(T) { return comparison<T>(d); });
  if (type.bits == 64) return comparison<double>(d);
  if (type.bits != 32) return nullptr;
  if (!d.take("ftz")) return comparison<float>(d);
  return each(d, [](Modes modes, float a, float b) { return compare(modes, flushed(a), flushed(b)); });
}

template <class Whole, class Part>
void unpack(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr int parts = sizeof(Whole) / sizeof(Part);
  for (int i = 0; i < parts; ++i) {
    Lanes part;
    for (int lane = 0; lane < warp_size; ++lane) {
      part.of[lane] = static_cast<Part>(warp.get<Whole>(instruction.operands[parts], lane) >> 8 * sizeof(Part) * i);
    }
    warp.set(instruction.operands[i], lanes, part);
  }
}

Handler move(Decoder& d) {
  const bool wide = d.modes.type.bits == 64;
  const std::size_t results = d.statement.arguments.at(0).values.size();
  const std::size_t sources = d.statement.arguments.at(1).values.size();
  if (results == 1 && sources == 1) {
    return wide ? each(d, [](Modes, u64 a) { return a; }) : each(d, [](Modes, u32 a) { return a; });
  }
  const std::size_t part_bits = 8UL * d.modes.type.bytes() / (results * sources);
  if (part_bits < 16) return nullptr;
  if (results > 1) return !wide ? unpack<u32, u16> : part_bits == 32 ? unpack<u64, u32> : unpack<u64, u16>;
  if (!wide) return each(d, [](Modes, u16 a, u16 b) { return u32{b} << 16 | a; });
  if (part_bits == 32) return each(d, [](Modes, u32 a, u32 b) { return u64{b} << 32 | a; });
  return each(d, [](Modes, u16 a, u16 b, u16 c, u16 e) { return u64{e} << 48 | u64{c} << 32 | u64{b} << 16 | a; });
}

template <class T>
Handler select(Decoder& d) {
  return each(d, [](Modes modes, T a, T b, u32 predicate) { return (predicate & 1) != u32{modes.negated} ? a : b; });
}

}  // namespace

Handler decode_selection(Decoder& d) {
  if (d.name == "mov") return move(d);
  if (d.name == "setp") return set_predicate(d);
  if (d.name == "selp") return d.modes.type.bits == 64 ? select<u64>(d) : select<u32>(d);
  return nullptr;
}

}  // namespace samebits::emulated
