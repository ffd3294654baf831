// From an opcode's text to its handler. Each file of this folder decodes one family of instructions.
#pragma once

#include <initializer_list>
#include <optional>

#include "machine/program.h"

namespace samebits::emulated {

/// A family takes the modifiers that it knows. If any is left over, the instruction is unknown.
class Decoder {
 public:
  using Words = std::initializer_list<std::string_view>;

  explicit Decoder(const Statement& statement);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const Statement& statement;
  std::string_view name;
  Instruction instruction;
  Modes& modes = instruction.modes;
  int operand_count = 0;

  bool take(std::string_view modifier);
  /// Takes one of them, and returns its index, or -1.
  int take_one_of(Words modifiers);
  /// For hints, and for what can't matter where accesses take effect one at a time.
  void ignore(Words modifiers);
  void ignore_all() { modifiers_.clear(); }
  bool take_rounding();
  void take_space();
  /// Takes the order and scope of an access, and its cache hints.
  void take_semantics();
  [[nodiscard]] bool is_done() const { return modifiers_.empty(); }

 private:
  std::vector<std::string_view> modifiers_;
};

// Each returns null for an instruction that it doesn't know.
Handler decode_access(Decoder& decoder);
Handler decode_asynchronous(Decoder& decoder);
Handler decode_bits(Decoder& decoder);
Handler decode_collective(Decoder& decoder);
Handler decode_control(Decoder& decoder);
Handler decode_conversion(Decoder& decoder);
Handler decode_floating(Decoder& decoder);
Handler decode_integer(Decoder& decoder);
Handler decode_matrix(Decoder& decoder);
Handler decode_selection(Decoder& decoder);

std::optional<Instruction> decode(const Statement& statement);

}  // namespace samebits::emulated
