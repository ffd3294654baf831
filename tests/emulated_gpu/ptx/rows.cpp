// PTX never reuses a register. Those that live within one basic block share rows here, so that a warp fits in cache.
#include <limits>
#include <unordered_map>

#include "ptx/syntax.h"

namespace samebits::emulated {
namespace {

struct Life {
  int block = -1;
  int last = -1;  // the statement that names it last
  bool brief = false;
  Row row = 0;
};

/// Calls `visit(value, may_be_result)`, with the sources first.
void for_each_value(Statement& statement, const auto& visit) {
  for (Value& value : statement.guard) visit(value, false);
  for (std::size_t i = statement.arguments.size(); i-- > 0;) {
    Argument& argument = statement.arguments[i];
    for (Value& value : argument.values) visit(value, i == 0 && !argument.is_address && statement.guard.empty());
  }
}

std::vector<Life> lives_of(Syntax& syntax) {
  std::vector<bool> is_target(syntax.statements.size());
  for (const Statement& statement : syntax.statements) {
    if (statement.target >= 0) is_target[statement.target] = true;
  }
  std::vector<Life> lives(syntax.variables);
  for (int i = 0, block = 0; i < std::ssize(syntax.statements); ++i) {
    if (is_target[i]) ++block;
    for_each_value(syntax.statements[i], [&](const Value& value, bool may_be_result) {
      if (value.kind != Value::Kind::variable) return;
      Life& life = lives[value.number];
      life = {.block = block, .last = i, .brief = life.block < 0 ? may_be_result : life.brief && life.block == block};
    });
  }
  return lives;
}

class Rows {
 public:
  RegisterLayout layout = {.rows = 2 * special_registers.size(), .constants = {}};

  Row take(bool wide) {
    if (layout.rows + 2 > std::numeric_limits<Row>::max()) fault("the kernel has too many registers");
    const auto row = static_cast<Row>(layout.rows);
    layout.rows += wide ? 2 : 1;
    return row;
  }

  Row borrow(bool wide) {
    if (free_[wide].empty()) return take(wide);
    const Row row = free_[wide].back();
    free_[wide].pop_back();
    return row;
  }

  void give_back(const Value& value) { free_[value.wide].push_back(value.row); }

  Row constant(u64 value) {
    Row& row = constants_[value];
    if (row == 0) layout.constants.push_back({row = take(true), value});
    return row;
  }

 private:
  std::vector<Row> free_[2];
  std::unordered_map<u64, Row> constants_;
};

}  // namespace

RegisterLayout assign_rows(Syntax& syntax) {
  std::vector<Life> lives = lives_of(syntax);
  Rows rows;
  for (int i = 0; i < std::ssize(syntax.statements); ++i) {
    for_each_value(syntax.statements[i], [&](Value& value, bool /*may_be_result*/) {
      if (value.kind == Value::Kind::constant) value.row = rows.constant(value.number);
      if (value.kind == Value::Kind::special) value.row = static_cast<Row>(2 * value.number);
      if (value.kind != Value::Kind::variable) return;
      Life& life = lives[value.number];
      if (life.row == 0) life.row = life.brief ? rows.borrow(value.wide) : rows.take(value.wide);
      value.row = life.row;
    });
    for_each_value(syntax.statements[i], [&](const Value& value, bool /*may_be_result*/) {
      if (value.kind != Value::Kind::variable) return;
      Life& life = lives[value.number];
      if (life.brief && life.last == i) rows.give_back(value);
      life.brief = life.brief && life.last != i;
    });
  }
  return rows.layout;
}

}  // namespace samebits::emulated
