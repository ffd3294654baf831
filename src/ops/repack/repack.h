// Copies an operand that the TMA unit can't address (odd row lengths, odd offsets, a strided last axis) to one it can.
#pragma once

#include <cstddef>
#include <vector>

#include "common/base.h"
#include "runtime/gpu.h"

namespace samebits::ops::repack {

/// Workspace that `addressable` takes for this view: a multiple of 16, and 0 if the view is empty or fine as it is.
std::size_t workspace_bytes(const View4& view);

/// Appends the kernel that `addressable` would run, if any, unless it is listed already.
void list_kernels(const View4& view, std::vector<Kernel>& kernels);

/// `view` itself, or a copy of it at `workspace`, which is then advanced. Broadcast axes stay broadcast.
View4 addressable(const runtime::Gpu& gpu, const View4& view, std::byte*& workspace);

}  // namespace samebits::ops::repack
