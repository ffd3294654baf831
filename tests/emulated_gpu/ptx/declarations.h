// Variables and functions, as a module declares them.
#pragma once

#include <unordered_map>

#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace samebits::emulated {

struct Declaration {
  std::string_view space;  // such as ".shared"
  std::string_view name;
  u32 element_bytes = 1;
  u32 alignment = 1;
  u32 bytes = 0;                // 0 for an array without a size
  std::size_t initializer = 0;  // the position of its tokens, if any
};

/// Reads from the state space to the end of the name and its extents.
Declaration read_declaration(Tokens& tokens);

struct Routine {
  std::vector<Declaration> results;
  std::vector<Declaration> parameters;
  u64 most_threads = 1024;
  std::size_t body = 0;  // the position of its opening brace
};

struct Outline {
  int target = 0;
  std::unordered_map<std::string_view, Declaration> variables;
  std::unordered_map<std::string_view, Routine> routines;
};

Outline read_outline(Tokens& tokens);

/// The bytes of a variable in global or constant memory.
std::vector<u8> initial_bytes(Tokens& tokens, const Declaration& variable);

}  // namespace samebits::emulated
