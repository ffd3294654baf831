#include "runtime/kernel_of.h"

#include "samebits/text.h"

namespace samebits::runtime {
namespace {

/// The template's argument, with its namespaces.
std::string_view argument_of(std::string_view signature) {
  const std::size_t begin = signature.rfind("= ") + 2;
  return signature.substr(begin, signature.size() - 1 - begin);
}

std::string_view without_scope(std::string_view name) { return name.substr(name.rfind(':') + 1); }

std::string_view name_at(const Field& owner, std::size_t index) {
  std::string_view rest = owner.names;
  for (; index > 0; --index) rest.remove_prefix(rest.find(", ") + 2);
  return rest.substr(0, rest.find(','));
}

/// With designators, so that NVRTC refuses a list that is out of order.
std::string spelling_of(const Field& field) {
  if (field.type == nullptr) return field.is_bool ? concat(field.number != 0) : concat(field.number);
  const std::string_view type = argument_of(field.type);
  if (field.enumerator != nullptr) return concat(type, "::", without_scope(argument_of(field.enumerator)));
  std::string fields;
  for (std::size_t i = 0; i < field.fields.size(); ++i) {
    fields += concat(i > 0 ? ", ." : ".", name_at(field, i), " = ", spelling_of(field.fields[i]));
  }
  return concat(type, '{', fields, '}');
}

/// Element types stand alone, flags appear if they are set, and a tile is "128x256". The rest is "field.value".
std::string suffix_of(const Field& owner) {
  std::string suffix;
  for (std::size_t i = 0; i < owner.fields.size(); ++i) {
    const Field& field = owner.fields[i];
    const std::string_view name = name_at(owner, i);
    if (field.enumerator != nullptr) {
      const std::string_view value = without_scope(argument_of(field.enumerator));
      if (argument_of(field.type) == "samebits::DType") {
        suffix += concat('_', value);
      } else if (value != "none" && value != "plain") {
        suffix += concat('_', name, '.', value);
      }
    } else if (field.type != nullptr) {
      suffix += suffix_of(field);
    } else if (field.is_bool) {
      if (field.number != 0) suffix += concat('_', name);
    } else if (name == "block_m" || name == "block_n") {
      suffix += concat(name == "block_m" ? '_' : 'x', field.number);
    } else {
      suffix += concat('_', name, '.', field.number);
    }
  }
  return suffix;
}

}  // namespace

Kernel kernel_of(const char* function, const char* header, const Field& config) {
  return {.name = concat(without_scope(function), suffix_of(config)),
          .header = header,
          .expression = concat("samebits::ops::", function, '<', spelling_of(config), '>')};
}

}  // namespace samebits::runtime
