// Makes the handler of an instruction from a lambda for one lane.
#pragma once

#include <utility>

#include "instructions/decoder.h"
#include "machine/warp.h"

namespace samebits::emulated {

template <class Signature>
struct Lanewise;

/// It computes every lane, so that the loop becomes vector code, and keeps the results of the active ones.
template <class Function, class Result, class... Sources>
struct Lanewise<Result (Function::*)(Modes, Sources...) const> {
  static constexpr int operands = 1 + sizeof...(Sources);

  [[gnu::flatten]] static void run(Warp& warp, const Instruction& instruction, Mask lanes) {
    const Modes modes = instruction.modes;
    Lanes low;
    Lanes high;
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      for (int lane = 0; lane < warp_size; ++lane) {
        const Result result = Function()(modes, warp.get<Sources>(instruction.operands[1 + I], lane)...);
        low.of[lane] = Warp::low_word(result);
        if constexpr (sizeof result == 8) high.of[lane] = std::bit_cast<u64>(result) >> 32;
      }
    }(std::index_sequence_for<Sources...>());
    warp.set(instruction.operands[0], lanes, low);
    if constexpr (sizeof(Result) == 8) warp.set(instruction.operands[0] + 1, lanes, high);
  }
};

/// `Function` takes the `Modes` and the sources. The result is null if the instruction has other operands.
template <class Function>
Handler each(const Decoder& decoder, Function /*function*/) {
  using Made = Lanewise<decltype(&Function::operator())>;
  return decoder.operand_count == Made::operands ? Made::run : nullptr;
}

/// Calls `choose` with a value of the integer type, which has 16 bits or more.
Handler with_integer(Type type, const auto& choose) {
  if (!type.is_integer()) return nullptr;
  if (type.bits == 16) return type.is_signed() ? choose(short{}) : choose(u16{});
  if (type.bits == 32) return type.is_signed() ? choose(int{}) : choose(u32{});
  return type.is_signed() ? choose(i64{}) : choose(u64{});
}

inline void do_nothing(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*lanes*/) {}

}  // namespace samebits::emulated
