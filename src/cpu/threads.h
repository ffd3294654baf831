// The CPU back end's threads.
#pragma once

#include <functional>

#include "common/base.h"

namespace samebits::cpu {

/// The most threads that a call from this thread uses.
int thread_limit();

/// Calls `task(0)` to `task(count − 1)` on several threads, in any order and in `IeeeMode`. After a task or the
/// interrupt check has thrown, no further task starts, and the exception leaves this function.
void parallel_for(i64 count, const std::function<void(i64)>& task);

/// Throws if the call that this task belongs to has been abandoned. A task whose length grows with the problem calls it
/// at least every few milliseconds.
void allow_interrupt();

}  // namespace samebits::cpu
