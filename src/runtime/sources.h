// The kernels' source files, which the build embeds in the library.
#pragma once

#include <span>
#include <string_view>

namespace samebits::runtime {

struct Source {
  const char* name;  // as an #include spells it
  const char* text;
};

std::span<const Source> sources();

/// The SHA-256 of every name and text.
std::string_view sources_digest();

}  // namespace samebits::runtime
