#pragma once

#include <string_view>

#include "runtime/gpu.h"

namespace samebits::trials {

/// Returns if the operator may run on this GPU: its model is tested, or the operator's trial has passed, now or before.
/// Otherwise it throws. It is thread-safe, and legal during graph capture.
void require_pass(const runtime::Gpu& gpu, std::string_view name);

}  // namespace samebits::trials
