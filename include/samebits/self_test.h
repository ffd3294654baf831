// On a GPU model that samebits has never run on, an operator's first call makes one small trial against the CPU back
// end. These calls make such a trial on demand. docs/runtime.md has the details.
#pragma once

#include <string_view>
#include <vector>

namespace samebits {

/// The operators, as `Call::name` gives them. Each has a trial.
std::vector<std::string_view> self_test_operators();

/// Runs an operator's trial on a GPU of any model, and throws `Kind::runtime` if the result is wrong. It neither reads
/// nor changes what first calls have remembered.
void self_test(std::string_view name, int gpu = 0);

}  // namespace samebits
