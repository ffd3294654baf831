// A kernel as it is parsed: names are resolved, calls are inlined, and opcodes are still text.
#pragma once

#include <array>
#include <deque>
#include <string_view>
#include <vector>

#include "fault.h"

namespace samebits::emulated {

/// The index of 32 bits for each lane in a warp's registers. A 64-bit value has its high half in the next row.
using Row = u16;

/// The first rows. "_" takes results that nobody wants, and "dynamic" is the address of dynamic shared memory. Each has
/// two rows. Clocks stand still, since the emulator finds deadlocks itself.
inline constexpr std::array<std::string_view, 30> special_registers = {"_",
                                                                       "dynamic",
                                                                       "%tid.x",
                                                                       "%tid.y",
                                                                       "%tid.z",
                                                                       "%ntid.x",
                                                                       "%ntid.y",
                                                                       "%ntid.z",
                                                                       "%ctaid.x",
                                                                       "%ctaid.y",
                                                                       "%ctaid.z",
                                                                       "%nctaid.x",
                                                                       "%nctaid.y",
                                                                       "%nctaid.z",
                                                                       "%laneid",
                                                                       "%warpid",
                                                                       "%lanemask_eq",
                                                                       "%lanemask_lt",
                                                                       "%lanemask_le",
                                                                       "%lanemask_gt",
                                                                       "%lanemask_ge",
                                                                       "WARP_SZ",
                                                                       "%dynamic_smem_size",
                                                                       "%clock",
                                                                       "%clock64",
                                                                       "%globaltimer",
                                                                       "%globaltimer_lo",
                                                                       "%globaltimer_hi",
                                                                       "%smid",
                                                                       "%nsmid"};

/// Addresses in shared memory start here, so that 0 is out of range.
inline constexpr u32 shared_start = 1024;

enum class Space : u8 { generic, global, shared, local, param };

struct Value {
  enum class Kind : u8 { variable, special, constant };

  Kind kind = Kind::constant;
  u64 number = 0;  // which register, or the constant
  bool wide = false;
  bool is_predicate = false;
  bool negated = false;
  Space space = Space::generic;  // of the variable whose address it is
  Row row = 0;
};

/// One value, a vector in braces, `a|b`, or an address.
struct Argument {
  std::vector<Value> values;
  bool is_address = false;
  int offset = 0;
};

struct Statement {
  std::string_view opcode;
  int line = 0;
  std::vector<Value> guard = {};  // one or none
  std::vector<Argument> arguments = {};
  int target = -1;  // of a branch
};

struct Parameter {
  u32 offset;
  u32 bytes;
};

/// What a kernel needs beside its instructions.
struct Resources {
  int target = 0;  // such as 80
  u64 most_threads = 1024;
  std::vector<Parameter> parameters;
  u32 parameter_bytes = 0;
  u32 static_shared_bytes = 0;
  u32 dynamic_alignment = 16;
  u32 local_bytes = 0;
  std::deque<std::vector<u8>> globals;

  [[nodiscard]] u32 dynamic_start() const { return round_up(shared_start + static_shared_bytes, dynamic_alignment); }
};

struct Syntax {
  Resources resources;
  std::vector<Statement> statements;
  int variables = 0;
};

/// The result refers to `text`.
Syntax parse(std::string_view text, std::string_view entry);

struct Constant {
  Row row;
  u64 value;
};

struct RegisterLayout {
  int rows = 0;
  std::vector<Constant> constants;
};

/// Sets the `row` of every value.
RegisterLayout assign_rows(Syntax& syntax);

}  // namespace samebits::emulated
