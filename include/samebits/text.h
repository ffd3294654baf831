// The library's types as text, for messages.
#pragma once

#include <ostream>
#include <sstream>
#include <string>

#include "samebits/error.h"
#include "samebits/tensor.h"

namespace samebits {

inline std::ostream& operator<<(std::ostream& out, DType type) { return out << name_of(type); }

inline std::ostream& operator<<(std::ostream& out, Format format) {
  return format <= Format::nvfp4 ? out << name_of(format) : out << static_cast<int>(format);
}

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

/// The parts as one string. The classic locale keeps digit separators out of kernel names.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  ((text << std::boolalpha) << ... << parts);
  return text.str();
}

/// Throws. A message about bad input gives the argument's name, its value and the rule.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

}  // namespace samebits
