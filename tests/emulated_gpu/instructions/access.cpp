// Loads, stores and atomics.
#include <cstring>

#include "instructions/address.h"
#include "instructions/lanewise.h"
#include "instructions/rounding.h"

namespace samebits::emulated {
namespace {

/// Checks the range, and returns where the bytes lie on the host. `stored` is what a plain store is about to put there.
[[gnu::always_inline]] inline u8* locate(Warp& warp, const Instruction& instruction, Address address, int lane,
                                         u32 bytes, bool writes, const void* stored = nullptr) {
  Block& block = warp.block;
  if (address.space == Space::global) {
    return block.global.at({address.at, bytes, writes, instruction.modes.strong}, (warp.early >> lane & 1) != 0,
                           instruction.line, stored);
  }
  if (address.space == Space::shared) return &block.shared[block.shared_offset(address.at, bytes)];
  if (address.space == Space::local) {
    const u64 size = warp.local.size() / warp_size;
    if (address.at + bytes > size) fault("is out of range in local memory, at byte ", address.at, " of ", size);
    return &warp.local[lane * size + address.at];
  }
  if (writes) fault("writes to a parameter");
  if (address.at + bytes > block.launch.parameters.size()) fault("is out of range in its parameters");
  return &block.launch.parameters[address.at];
}

/// To the race check, a strong access to shared memory is a read, which also orders the warps that make one.
void communicate(Warp& warp, bool reads, bool writes) {
  Block& block = warp.block;
  if (reads) block.races.acquire(warp.index, block.flags);
  if (writes) block.races.release(warp.index, block.flags);
}

template <class T, int Count>
void load(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr u32 bytes = Count * sizeof(T);
  const Modes modes = instruction.modes;
  bool shared = false;
  for_each_lane(lanes, [&](int lane) {
    const Address address =
        address_of(warp, modes.space, instruction.operands[Count], instruction.offsets[0], lane, bytes);
    T values[Count];
    std::memcpy(values, locate(warp, instruction, address, lane, bytes, false), bytes);
    if (address.space == Space::shared) {
      if (modes.strong && !std::exchange(shared, true)) communicate(warp, true, false);
      warp.block.races.read({warp.index, lane}, address.at - shared_start, bytes);
    }
    for (int i = 0; i < Count; ++i) {
      modes.wide ? warp.set<u64>(instruction.operands[i], lane, values[i])
                 : warp.set(instruction.operands[i], lane, values[i]);
    }
  });
  if (modes.acquires) warp.block.global.acquire();
  warp.polled = warp.polled || modes.strong;
}

/// From a parameter by its name, which is the same for every lane.
template <class T, int Count>
void load_once(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int first = std::countr_zero(lanes);
  load<T, Count>(warp, instruction, 1U << first);
  for (int i = 0; i < Count; ++i) {
    const Row row = instruction.operands[i];
    warp.broadcast(row, lanes, warp.get<u32>(row, first));
    if (instruction.modes.wide) warp.broadcast(row + 1, lanes, warp.get<u32>(row + 1, first));
  }
}

template <class T, int Count>
void store(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr u32 bytes = Count * sizeof(T);
  const Modes modes = instruction.modes;
  Races& races = warp.block.races;
  if (modes.releases) warp.block.global.release();
  bool shared = false;
  for_each_lane(lanes, [&](int lane) {
    const Address address = address_of(warp, modes.space, instruction.operands[0], instruction.offsets[0], lane, bytes);
    T values[Count];
    for (int i = 0; i < Count; ++i) values[i] = warp.get<T>(instruction.operands[1 + i], lane);
    u8* to = locate(warp, instruction, address, lane, bytes, true, values);
    if (address.space == Space::shared) {
      const u32 offset = address.at - shared_start;
      modes.strong ? races.read({warp.index, lane}, offset, bytes)
                   : races.write({warp.index, lane}, offset, bytes, std::memcmp(to, values, bytes) != 0);
      shared = true;
    }
    std::memcpy(to, values, bytes);
  });
  if (shared && modes.strong) communicate(warp, false, true);
  warp.block.launch.progressed = true;
}

enum class Atomic : u8 { add, min, max, inc, dec, all, any, differ, exchange, compare_and_swap };

template <class T>
T combine(Atomic operation, T old, T b, T c) {
  if constexpr (std::is_floating_point_v<T>) {
    return canonical(flushed(flushed(old) + flushed(b)));
  } else {
    switch (operation) {
      case Atomic::add: return old + b;
      case Atomic::min: return lesser(old, b);
      case Atomic::max: return greater(old, b);
      case Atomic::inc: return old >= b ? 0 : old + 1;
      case Atomic::dec: return old == 0 || old > b ? b : old - 1;
      case Atomic::all: return old & b;
      case Atomic::any: return old | b;
      case Atomic::differ: return old ^ b;
      case Atomic::exchange: return b;
      default: return old == b ? c : old;
    }
  }
}

template <class T, bool Returns>
void atomic(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Row* sources = &instruction.operands[Returns ? 1 : 0];
  if (instruction.modes.releases) warp.block.global.release();
  bool shared = false;
  for_each_lane(lanes, [&](int lane) {
    const Address address =
        address_of(warp, instruction.modes.space, sources[0], instruction.offsets[0], lane, sizeof(T));
    u8* data = locate(warp, instruction, address, lane, sizeof(T), true);
    if (address.space == Space::shared) {
      if (!std::exchange(shared, true)) communicate(warp, Returns, false);
      warp.block.races.read({warp.index, lane}, address.at - shared_start, sizeof(T));
    }
    T old;
    std::memcpy(&old, data, sizeof old);
    const T result = combine(static_cast<Atomic>(instruction.modes.variant), old, warp.get<T>(sources[1], lane),
                             warp.get<T>(sources[2], lane));
    std::memcpy(data, &result, sizeof result);
    if (result != old) warp.block.launch.progressed = true;
    if (Returns) warp.set(instruction.operands[0], lane, old);
  });
  if (shared) communicate(warp, false, true);
  if (instruction.modes.acquires) warp.block.global.acquire();
  warp.polled = warp.polled || Returns;
}

template <class T, int Count>
Handler transfer(const Decoder& d) {
  if (d.operand_count != Count + 1) return nullptr;
  if (d.name == "st") return store<std::make_unsigned_t<T>, Count>;
  const bool named = d.statement.arguments.back().values[0].kind == Value::Kind::constant;
  return named && d.modes.space == Space::param ? load_once<T, Count> : load<T, Count>;
}

template <class T>
Handler transfer(Decoder& d) {
  if (d.take("v2")) return transfer<T, 2>(d);
  if constexpr (sizeof(T) < 8) {
    if (d.take("v4")) return transfer<T, 4>(d);
  }
  return transfer<T, 1>(d);
}

Handler load_or_store(Decoder& d) {
  const bool is_signed = d.modes.type.is_signed();
  switch (d.modes.type.bytes()) {
    case 1: return is_signed ? transfer<signed char>(d) : transfer<u8>(d);
    case 2: return is_signed ? transfer<short>(d) : transfer<u16>(d);
    case 4: return is_signed ? transfer<int>(d) : transfer<u32>(d);
    case 8: return transfer<u64>(d);
    default: return nullptr;
  }
}

Handler read_modify_write(Decoder& d) {
  d.modes.strong = true;
  d.modes.variant = d.take_one_of({"add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"});
  const auto choose = [&]<class T>(T) -> Handler { return d.name == "atom" ? atomic<T, true> : atomic<T, false>; };
  return d.modes.type.is_floating() && d.modes.type.bits == 32 ? choose(float{}) : with_integer(d.modes.type, choose);
}

}  // namespace

Handler decode_access(Decoder& d) {
  d.take_space();
  if (d.name == "cvta" && d.take("to")) return each(d, [](Modes m, u64 a) { return a - window_of(m.space); });
  if (d.name == "cvta") return each(d, [](Modes m, u64 a) { return a + window_of(m.space); });
  if (d.name == "isspacep") return each(d, [](Modes m, u64 a) { return space_of(a) == m.space; });
  d.take_semantics();
  if (d.name == "ld" || d.name == "ldu" || d.name == "st") return load_or_store(d);
  return d.name == "atom" || d.name == "red" ? read_modify_write(d) : nullptr;
}

}  // namespace samebits::emulated
