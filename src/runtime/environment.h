#pragma once

#include <cstdlib>
#include <string>

namespace samebits::runtime {

/// An environment variable's value. An empty one counts as unset.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace samebits::runtime
