// A kernel as it runs: an array of instructions, each with the function that executes it for a warp.
#pragma once

#include <string>

#include "ptx/syntax.h"

namespace samebits::emulated {

inline constexpr int warp_size = 32;

/// A bit for each lane.
using Mask = u32;
inline constexpr Mask all_lanes = ~0U;

struct Type {
  enum class Kind : u8 { none, predicate, unsigned_integer, signed_integer, floating };

  Kind kind = Kind::none;
  u8 bits = 0;                // of one element
  DType format = DType::f32;  // if it is floating, and has at most 32 bits
  bool pair = false;

  [[nodiscard]] bool is_signed() const { return kind == Kind::signed_integer; }
  [[nodiscard]] bool is_integer() const { return is_signed() || kind == Kind::unsigned_integer; }
  [[nodiscard]] bool is_floating() const { return kind == Kind::floating; }
  [[nodiscard]] int bytes() const { return bits * (pair ? 2 : 1) / 8; }
};

enum class Rounding : u8 { nearest, zero, down, up };

/// What an opcode's modifiers leave to be looked at while it runs.
struct Modes {
  Type type;
  Type source;  // of a conversion
  Rounding rounding = Rounding::nearest;
  Space space = Space::generic;
  u8 variant = 0;  // its meaning is up to the instruction
  u8 count = 0;    // of a vector's elements, or of the operands
  bool flush = false;
  bool saturate = false;
  bool relu = false;
  bool negated = false;  // the predicate among its sources
  bool wide = false;     // its first operand has 64 bits
  bool strong = false;   // an access through which threads may communicate
  bool acquires = false;
  bool releases = false;
};

enum class Flow : u8 {
  plain,
  branch,
  exit,
  warp_barrier,  // waits for the lanes that its operand names, which may be at another one
  collective,    // waits for the lanes that its last operand names
  aligned,       // waits for the whole warp
};

class Warp;
struct Instruction;
using Handler = void (*)(Warp& warp, const Instruction& instruction, Mask lanes);

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::plain;
  bool guard_negated = false;
  Row guard = 0;                      // 0 if it has none
  int offsets[2] = {};                // of its addresses, or a branch's target
  std::array<Row, 14> operands = {};  // as they are written, with vectors spelled out
  Modes modes;
  int line = 0;
};

struct Program {
  Program(std::string ptx, std::string_view entry);

  /// Such as "PTX line 12 (trap;)".
  [[nodiscard]] std::string quote(int line) const;

  std::string text;
  std::string name;
  Resources resources;
  RegisterLayout registers;
  std::vector<Instruction> code;
};

}  // namespace samebits::emulated
