#include "instructions/decoder.h"

#include <algorithm>
#include <map>

namespace samebits::emulated {
namespace {

std::optional<Type> type_named(std::string_view name) {
  using enum Type::Kind;
  // clang-format off
  static const std::map<std::string_view, Type> types = {
      {"pred", {predicate, 1}},
      {"b8", {unsigned_integer, 8}}, {"b16", {unsigned_integer, 16}}, {"b32", {unsigned_integer, 32}},
      {"b64", {unsigned_integer, 64}},
      {"u8", {unsigned_integer, 8}}, {"u16", {unsigned_integer, 16}}, {"u32", {unsigned_integer, 32}},
      {"u64", {unsigned_integer, 64}},
      {"s8", {signed_integer, 8}}, {"s16", {signed_integer, 16}}, {"s32", {signed_integer, 32}},
      {"s64", {signed_integer, 64}},
      {"u16x2", {unsigned_integer, 16, DType::f32, true}}, {"s16x2", {signed_integer, 16, DType::f32, true}},
      {"f32", {floating, 32}}, {"f32x2", {floating, 32, DType::f32, true}}, {"f64", {floating, 64}},
      {"f16", {floating, 16, DType::f16}}, {"f16x2", {floating, 16, DType::f16, true}},
      {"bf16", {floating, 16, DType::bf16}}, {"bf16x2", {floating, 16, DType::bf16, true}},
      {"e4m3x2", {floating, 8, DType::e4m3, true}}, {"e5m2x2", {floating, 8, DType::e5m2, true}}};
  // clang-format on
  const auto found = types.find(name);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

Decoder::Decoder(const Statement& statement) : statement(statement) {
  for (std::string_view rest = statement.opcode; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
    const std::optional<Type> type = type_named(part);
    if (name.empty()) {
      name = part;
    } else if (type && modes.source.kind == Type::Kind::none) {
      (modes.type.kind == Type::Kind::none ? modes.type : modes.source) = *type;
    } else {
      modifiers_.push_back(part);
    }
  }

  instruction.line = statement.line;
  for (const Value& guard : statement.guard) {
    instruction.guard = guard.row;
    instruction.guard_negated = guard.negated;
  }
  int addresses = 0;
  for (const Argument& argument : statement.arguments) {
    if (argument.is_address && addresses < 2) instruction.offsets[addresses++] = argument.offset;
    for (const Value& value : argument.values) {
      if (operand_count == 0) modes.wide = value.wide;
      modes.negated = modes.negated || value.negated;
      if (operand_count < std::ssize(instruction.operands)) instruction.operands[operand_count] = value.row;
      ++operand_count;
    }
  }
  modes.count = operand_count;
}

bool Decoder::take(std::string_view modifier) { return std::erase(modifiers_, modifier) > 0; }

int Decoder::take_one_of(Words modifiers) {
  const auto* found = std::ranges::find_if(modifiers, [&](std::string_view modifier) { return take(modifier); });
  return found != modifiers.end() ? static_cast<int>(found - modifiers.begin()) : -1;
}

void Decoder::ignore(Words modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

bool Decoder::take_rounding() {
  const int rounding = take_one_of({"rn", "rz", "rm", "rp"});
  modes.rounding = static_cast<Rounding>(greater(rounding, 0));
  return rounding >= 0;
}

void Decoder::take_space() {
  if (take("global") || take("const")) modes.space = Space::global;
  if (take("shared") || take("shared::cta")) modes.space = Space::shared;
  if (take("local")) modes.space = Space::local;
  if (take("param") || take("param::entry") || take("param::func")) modes.space = Space::param;
  // The address of a variable lies in that variable's space, as with the parameters of an inlined function.
  for (const Argument& argument : statement.arguments) {
    if (argument.is_address && argument.values[0].space != Space::generic) modes.space = argument.values[0].space;
  }
}

void Decoder::take_semantics() {
  const bool both = take("acq_rel");
  modes.acquires = both || take("acquire");
  modes.releases = both || take("release");
  modes.strong = modes.acquires || modes.releases || take("volatile") || take("relaxed");
  ignore({"weak", "cta", "gpu", "sys", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B",
          "L2::256B", "L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
}

std::optional<Instruction> decode(const Statement& statement) {
  for (const auto family : {decode_selection, decode_integer, decode_floating, decode_access, decode_bits,
                            decode_conversion, decode_control, decode_collective, decode_matrix, decode_asynchronous}) {
    Decoder decoder(statement);
    decoder.instruction.run = family(decoder);
    if (decoder.instruction.run != nullptr && decoder.is_done()) return decoder.instruction;
  }
  return std::nullopt;
}

}  // namespace samebits::emulated
