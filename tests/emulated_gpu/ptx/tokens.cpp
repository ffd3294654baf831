#include "ptx/tokens.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace samebits::emulated {
namespace {

bool in_word(char c) { return std::isalnum(static_cast<u8>(c)) != 0 || c == '_' || c == '$' || c == '%'; }

std::size_t length_through(std::string_view text, std::string_view end, std::size_t from) {
  return std::min(text.find(end, from), text.size() - end.size()) + end.size();
}

/// Of the token or comment at the start. A directive ends at the next dot, as in `.reg.b32`.
std::size_t first_length(std::string_view text) {
  if (text.starts_with("//")) return length_through(text, "\n", 2);
  if (text.starts_with("/*")) return length_through(text, "*/", 2);
  if (text[0] == '"') return length_through(text, "\"", 1);
  if (!in_word(text[0]) && text[0] != '.') return 1;
  std::size_t length = 1;
  while (length < text.size()) {
    if (text.substr(length).starts_with("::")) {
      length += 2;
    } else if (in_word(text[length]) || (text[length] == '.' && text[0] != '.')) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

Tokens::Tokens(std::string_view text) {
  for (int line = 1; !text.empty();) {
    const std::string_view token = text.substr(0, first_length(text));
    const bool blank = static_cast<u8>(token[0]) <= ' ' || token.starts_with("//") || token.starts_with("/*");
    blank ? void(line += static_cast<int>(std::ranges::count(token, '\n'))) : tokens_.push_back({token, line});
    text.remove_prefix(token.size());
  }
}

std::string_view Tokens::peek(int ahead) const {
  if (position + ahead >= tokens_.size()) fault("the PTX ends too early");
  return tokens_[position + ahead].text;
}

int Tokens::line() const { return tokens_.empty() ? 1 : tokens_[std::min(position, tokens_.size() - 1)].line; }

std::string_view Tokens::next() {
  const std::string_view text = peek();
  ++position;
  return text;
}

bool Tokens::accept(std::string_view text) {
  const bool found = peek() == text;
  if (found) ++position;
  return found;
}

void Tokens::expect(std::string_view text) {
  if (!accept(text)) fault("PTX line ", line(), " has ", peek(), " where ", text, " is expected");
}

void Tokens::skip_past(std::string_view text) {
  while (next() != text) continue;
}

void Tokens::skip_line() {
  for (const int first = line(); !ended() && line() == first;) ++position;
}

std::optional<u64> Tokens::accept_number() {
  if (accept("-")) return -number();
  if (std::isdigit(static_cast<u8>(peek()[0])) == 0) return std::nullopt;
  if (peek().find('.') != std::string_view::npos) fault("PTX line ", line(), ": decimal fractions are not emulated");
  const std::string text(next());
  const int prefix = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : 0;
  if (prefix == 'f' || prefix == 'd') return std::stoul(text.substr(2), nullptr, 16);
  return prefix == 'b' ? std::stoul(text.substr(2), nullptr, 2) : std::stoul(text, nullptr, 0);
}

u64 Tokens::number() {
  const std::optional<u64> value = accept_number();
  if (!value) fault("PTX line ", line(), " has ", peek(), " where a number is expected");
  return *value;
}

}  // namespace samebits::emulated
