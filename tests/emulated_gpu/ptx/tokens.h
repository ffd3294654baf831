#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "fault.h"

namespace samebits::emulated {

/// A cursor over the words and punctuation of PTX. An opcode is one word with its modifiers.
class Tokens {
 public:
  explicit Tokens(std::string_view text);

  std::size_t position = 0;

  [[nodiscard]] bool ended() const { return position >= tokens_.size(); }
  [[nodiscard]] std::string_view peek(int ahead = 0) const;
  [[nodiscard]] int line() const;
  std::string_view next();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  void skip_past(std::string_view text);
  void skip_line();

  /// An integer, or the bits of a floating-point literal.
  std::optional<u64> accept_number();
  u64 number();

 private:
  struct Token {
    std::string_view text;
    int line;
  };
  std::vector<Token> tokens_;
};

}  // namespace samebits::emulated
