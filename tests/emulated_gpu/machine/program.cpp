#include "machine/program.h"

#include "instructions/decoder.h"

namespace samebits::emulated {

Program::Program(std::string ptx, std::string_view entry) : text(std::move(ptx)), name(entry) {
  Syntax syntax = parse(text, entry);
  registers = assign_rows(syntax);
  resources = std::move(syntax.resources);
  for (const Statement& statement : syntax.statements) {
    const std::optional<Instruction> instruction = decode(statement);
    if (!instruction) fault(statement.opcode, " is not emulated, at ", quote(statement.line));
    code.push_back(*instruction);
  }
}

std::string Program::quote(int line) const {
  std::istringstream lines(text);
  std::string words;
  for (int i = 0; i < line; ++i) std::getline(lines, words);
  std::erase(words, '\t');
  return "PTX line " + std::to_string(line) + " (" + words + ")";
}

}  // namespace samebits::emulated
