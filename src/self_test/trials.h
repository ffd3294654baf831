#pragma once

#include <span>
#include <string_view>

#include "samebits/call.h"
#include "self_test/tensors.h"

namespace samebits::trials {

/// One small call of an operator, whose result on a GPU is held to the CPU's.
struct Trial {
  std::string_view name;  // the operator's
  float tolerance;        // see `Tensors::difference`
  Call (*call)(Tensors& tensors);
};

/// One for each operator.
std::span<const Trial> all();

}  // namespace samebits::trials
