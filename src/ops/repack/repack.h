// Copies an operand that the TMA unit can't address (odd row lengths, odd offsets, a strided last axis) to one it can.
#pragma once

#include "runtime/plan.h"

namespace samebits::ops::repack {

/// `view` itself, or a copy of it in the workspace. Broadcast axes stay broadcast.
View4 addressable(const View4& view, runtime::Plan& plan);

}  // namespace samebits::ops::repack
