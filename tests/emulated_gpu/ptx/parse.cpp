#include <string>

#include "ptx/declarations.h"

namespace samebits::emulated {
namespace {

constexpr std::string_view end_label = "the end";  // of an inlined function
constexpr int deepest_call = 16;

struct Scope {
  Scope* outer = nullptr;
  std::unordered_map<std::string, Value> names = {};
  std::unordered_map<std::string_view, int> labels = {};
  std::unordered_map<std::string_view, std::vector<std::string_view>> tables = {};
};

struct Jump {
  std::size_t statement;
  const Scope* scope;
  std::string_view label;
};

Value place(u32& end, const Declaration& variable, Space space, u32 start = 0) {
  const u32 offset = round_up(end, variable.alignment);
  end = offset + variable.bytes;
  return {.number = start + offset, .space = space};
}

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text), outline_(read_outline(tokens_)) {
    for (u64 i = 0; i < special_registers.size(); ++i) {
      module_.names[std::string(special_registers[i])] = {.kind = Value::Kind::special, .number = i};
    }
  }

  Syntax kernel(std::string_view name) {
    const Routine& entry = routine(name);
    resources_.target = outline_.target;
    resources_.most_threads = entry.most_threads;
    for (const Declaration& parameter : entry.parameters) {
      const Value address = place(resources_.parameter_bytes, parameter, Space::param);
      module_.names[std::string(parameter.name)] = address;
      resources_.parameters.push_back({static_cast<u32>(address.number), parameter.bytes});
    }
    tokens_.position = entry.body;
    block(module_);
    statements_.push_back({.opcode = "exit", .line = tokens_.line()});
    for (const Jump& jump : jumps_) statements_[jump.statement].target = find(jump.scope, &Scope::labels, jump.label);
    return {std::move(resources_), std::move(statements_), variables_};
  }

 private:
  const Routine& routine(std::string_view name) const {
    if (!outline_.routines.contains(name)) fault("the PTX has no function ", name);
    return outline_.routines.at(name);
  }

  template <class Map>
  static const Map::mapped_type& find(const Scope* scope, Map Scope::* map, std::string_view label) {
    for (; scope != nullptr; scope = scope->outer) {
      if (const auto found = (scope->*map).find(label); found != (scope->*map).end()) return found->second;
    }
    fault("the PTX has no label ", label);
  }

  void block(Scope& outer) {
    Scope& scope = scopes_.emplace_back(Scope{.outer = &outer});
    tokens_.expect("{");
    while (!tokens_.accept("}")) {
      if (tokens_.peek() == "{") {
        block(scope);
      } else if (tokens_.peek().starts_with('.')) {
        directive(scope);
      } else if (tokens_.peek(1) == ":") {
        label(scope);
      } else if (!tokens_.accept(";")) {
        instruction(scope);
      }
    }
  }

  void directive(Scope& scope) {
    if (tokens_.accept(".loc")) return tokens_.skip_line();
    if (tokens_.accept(".reg")) return registers(scope);
    if (tokens_.peek() != ".pragma") {
      const Declaration variable = read_declaration(tokens_);
      scope.names[std::string(variable.name)] = allocate(variable);
    }
    tokens_.skip_past(";");
  }

  Value new_register(std::string_view type) {
    return {.kind = Value::Kind::variable,
            .number = static_cast<u64>(variables_++),
            .wide = type.ends_with("64"),
            .is_predicate = type == ".pred"};
  }

  void registers(Scope& scope) {
    const std::string_view type = tokens_.next();
    do {
      const std::string name(tokens_.next());
      if (tokens_.accept("<")) {
        for (u64 i = tokens_.number(); i-- > 0;) scope.names[name + std::to_string(i)] = new_register(type);
        tokens_.expect(">");
      } else {
        scope.names[name] = new_register(type);
      }
    } while (tokens_.accept(","));
    tokens_.expect(";");
  }

  /// The arguments of a call lie in local memory.
  Value allocate(const Declaration& variable) {
    if (variable.space == ".local" || variable.space == ".param") {
      return place(resources_.local_bytes, variable, Space::local);
    }
    if (variable.space != ".shared") {
      const u8* data = resources_.globals.emplace_back(initial_bytes(tokens_, variable)).data();
      return {.number = reinterpret_cast<u64>(data), .space = Space::global};
    }
    if (variable.bytes > 0) return place(resources_.static_shared_bytes, variable, Space::shared, shared_start);
    resources_.dynamic_alignment = greater(resources_.dynamic_alignment, variable.alignment);
    Value address = module_.names.at("dynamic");
    address.space = Space::shared;
    return address;
  }

  void label(Scope& scope) {
    const std::string_view name = tokens_.next();
    tokens_.expect(":");
    scope.labels[name] = static_cast<int>(statements_.size());
    if (!tokens_.accept(".branchtargets")) return;
    do scope.tables[name].push_back(tokens_.next());
    while (tokens_.accept(","));
  }

  Value value(const Scope& innermost) {
    if (const std::optional<u64> number = tokens_.accept_number()) return {.number = *number};
    if (tokens_.accept("!")) {
      Value predicate = value(innermost);
      predicate.negated = true;
      return predicate;
    }
    const std::string name(tokens_.next());
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
    }
    if (!outline_.variables.contains(name)) fault("PTX line ", tokens_.line(), ": ", name, " is not emulated");
    return module_.names[name] = allocate(outline_.variables.at(name));
  }

  std::vector<Value> values_until(const Scope& scope, std::string_view end) {
    std::vector<Value> values;
    while (!tokens_.accept(end)) {
      values.push_back(value(scope));
      tokens_.accept(",");
    }
    return values;
  }

  Argument argument(const Scope& scope) {
    if (tokens_.accept("{")) return {values_until(scope, "}")};
    const bool is_address = tokens_.accept("[");
    Argument result = {.values = {value(scope)}, .is_address = is_address};
    if (tokens_.accept("|")) result.values.push_back(value(scope));
    if (!is_address) return result;
    while (!tokens_.accept("]")) {
      tokens_.accept("+");
      result.offset += static_cast<int>(tokens_.number());
    }
    return result;
  }

  void instruction(Scope& scope) {
    Statement statement = {.opcode = {}, .line = tokens_.line()};
    if (tokens_.accept("@")) statement.guard = {value(scope)};
    statement.opcode = tokens_.next();
    const std::string_view name = statement.opcode.substr(0, statement.opcode.find('.'));
    if (name == "bra") return jump(statement, scope, tokens_.next());
    if (name == "ret" && depth_ > 0) return jump(statement, scope, end_label);
    if (name == "brx") return indexed_jump(statement, scope);
    if (name == "call" && statement.guard.empty()) return call(scope);
    while (!tokens_.accept(";")) {
      statement.arguments.push_back(argument(scope));
      tokens_.accept(",");
    }
    statements_.push_back(std::move(statement));
  }

  void jump(Statement statement, const Scope& scope, std::string_view label) {
    statement.opcode = "bra";
    jumps_.push_back({statements_.size(), &scope, label});
    statements_.push_back(std::move(statement));
  }

  /// It becomes a comparison and a branch for each target.
  void indexed_jump(const Statement& statement, const Scope& scope) {
    if (!statement.guard.empty()) fault("PTX line ", statement.line, ": a guarded brx is not emulated");
    const Value index = value(scope);
    tokens_.expect(",");
    const Value chosen = new_register(".pred");
    u64 i = 0;
    for (const std::string_view label : find(&scope, &Scope::tables, tokens_.next())) {
      statements_.push_back({"setp.eq.u32", statement.line, {}, {{{chosen}}, {{index}}, {{Value{.number = i++}}}}});
      jump({.opcode = {}, .line = statement.line, .guard = {chosen}}, scope, label);
    }
    statements_.push_back({.opcode = "trap", .line = statement.line});
  }

  /// Inlines the function, whose parameters become other names of the caller's variables.
  void call(const Scope& caller) {
    const auto list = [&] { return tokens_.accept("(") ? values_until(caller, ")") : std::vector<Value>(); };
    const std::vector<Value> results = list();
    tokens_.accept(",");
    const Routine& callee = routine(tokens_.next());
    tokens_.accept(",");
    const std::vector<Value> arguments = list();

    Scope& scope = scopes_.emplace_back(Scope{.outer = &module_});
    for (std::size_t i = 0; i < results.size(); ++i) scope.names[std::string(callee.results.at(i).name)] = results[i];
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      scope.names[std::string(callee.parameters.at(i).name)] = arguments[i];
    }
    if (++depth_ > deepest_call) fault("PTX line ", tokens_.line(), ": recursion is not emulated");
    const std::size_t resume = tokens_.position;
    tokens_.position = callee.body;
    block(scope);
    scope.labels[end_label] = static_cast<int>(statements_.size());
    tokens_.position = resume;
    --depth_;
  }

  Tokens tokens_;
  Outline outline_;
  Scope module_;
  std::deque<Scope> scopes_;
  std::vector<Jump> jumps_;
  Resources resources_;
  std::vector<Statement> statements_;
  int variables_ = 0;
  int depth_ = 0;
};

}  // namespace

Syntax parse(std::string_view text, std::string_view entry) { return Parser(text).kernel(entry); }

}  // namespace samebits::emulated
