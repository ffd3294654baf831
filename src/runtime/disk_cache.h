// Compiled kernels on disk, one file a key. Processes share the folder without locks, since an entry appears whole or
// not at all, and a reader verifies it. No fault of the folder is an error: the kernel is just compiled again.
#pragma once

#include <optional>
#include <string>

#include "runtime/binary.h"

namespace samebits::runtime::disk_cache {

std::optional<Binary> load(const std::string& key);
void store(const std::string& key, const Binary& binary);

/// That a trial of the self-test has passed is an entry too, which holds nothing but its key.
bool has_pass(const std::string& key);
void store_pass(const std::string& key);

}  // namespace samebits::runtime::disk_cache
