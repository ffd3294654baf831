#pragma once

#include <sstream>
#include <stdexcept>

#include "common/base.h"

namespace samebits::emulated {

/// What the emulator can't run, or what a GPU would punish.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// It takes copies, so that the callers' hot paths can keep their values in registers.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(Parts... parts) {  // NOLINT(performance-unnecessary-value-param)
  std::ostringstream message;
  (message << ... << parts);
  throw Fault(message.str());
}

}  // namespace samebits::emulated
