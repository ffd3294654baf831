#include "ptx/declarations.h"

#include <cctype>
#include <string>

namespace samebits::emulated {
namespace {

std::vector<Declaration> read_parameters(Tokens& tokens) {
  std::vector<Declaration> parameters;
  if (!tokens.accept("(")) return parameters;
  while (!tokens.accept(")")) {
    parameters.push_back(read_declaration(tokens));
    tokens.accept(",");
  }
  return parameters;
}

void read_routine(Tokens& tokens, Outline& outline) {
  Routine routine;
  routine.results = read_parameters(tokens);
  const std::string_view name = tokens.next();
  routine.parameters = read_parameters(tokens);
  while (tokens.peek() != "{") {
    const std::string_view word = tokens.next();
    if (word == ";") return;
    if (word != ".maxntid" && word != ".reqntid") continue;
    routine.most_threads = tokens.number();
    while (tokens.accept(",")) routine.most_threads *= tokens.number();
  }
  routine.body = tokens.position;
  int depth = 0;
  do {
    const std::string_view word = tokens.next();
    depth += static_cast<int>(word == "{") - static_cast<int>(word == "}");
  } while (depth > 0);
  outline.routines[name] = routine;
}

}  // namespace

Declaration read_declaration(Tokens& tokens) {
  Declaration declaration = {.space = tokens.next(), .name = {}};
  u32 count = 1;
  while (tokens.peek().starts_with('.')) {
    const std::string word(tokens.next());
    if (word == ".align") declaration.alignment = tokens.number();
    if (word.size() < 3 || std::isdigit(static_cast<u8>(word[2])) == 0) continue;
    const u32 number = std::stoul(word.substr(2));
    word[1] == 'v' ? count = number : declaration.element_bytes = word.ends_with("x2") ? number / 4 : number / 8;
  }
  declaration.alignment = greater(declaration.alignment, count * declaration.element_bytes);
  declaration.name = tokens.next();
  while (tokens.accept("[")) {
    count *= tokens.accept_number().value_or(0);
    tokens.expect("]");
  }
  declaration.bytes = count * declaration.element_bytes;
  return declaration;
}

Outline read_outline(Tokens& tokens) {
  Outline outline;
  while (!tokens.ended()) {
    const std::string_view word = tokens.peek();
    if (word == ".global" || word == ".const" || word == ".shared") {
      Declaration variable = read_declaration(tokens);
      if (tokens.accept("=")) variable.initializer = tokens.position;
      outline.variables[variable.name] = variable;
      tokens.skip_past(";");
      continue;
    }
    tokens.next();
    if (word == ".target") outline.target = std::stoi(std::string(tokens.next().substr(3)));
    if (word == ".entry" || word == ".func") read_routine(tokens, outline);
  }
  return outline;
}

std::vector<u8> initial_bytes(Tokens& tokens, const Declaration& variable) {
  std::vector<u8> bytes;
  const std::size_t resume = tokens.position;
  tokens.position = variable.initializer;
  while (variable.initializer != 0 && !tokens.accept(";")) {
    if (tokens.accept("{") || tokens.accept("}") || tokens.accept(",")) continue;
    const u64 element = tokens.number();
    for (u32 i = 0; i < variable.element_bytes; ++i) bytes.push_back(static_cast<u8>(element >> 8 * i));
  }
  tokens.position = resume;
  bytes.resize(greater<std::size_t>(bytes.size(), variable.bytes));
  return bytes;
}

}  // namespace samebits::emulated
