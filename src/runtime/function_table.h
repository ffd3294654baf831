#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/driver.h"

namespace samebits::runtime {

/// One kernel on one GPU.
struct LoadedFunction {
  std::string config_bytes;
  std::mutex loading;                          // held for a whole compile, so it stops only this kernel's callers
  std::string name;                            // written before `handle`
  std::atomic<cu::Function> handle = nullptr;  // null until a load succeeds
};

/// A GPU's kernels, by the type and the bytes of their `Config`. Entries never move.
class FunctionTable {
 public:
  /// Adds an empty entry if there is none; otherwise it allocates nothing.
  LoadedFunction& at(u64 config_type, std::string_view config_bytes) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = entries_.find({config_type, config_bytes}); found != entries_.end()) return *found->second;
    }
    auto entry = std::make_unique<LoadedFunction>();
    entry->config_bytes = config_bytes;
    const Key key = {config_type, entry->config_bytes};
    const std::scoped_lock lock(mutex_);
    return *entries_.try_emplace(key, std::move(entry)).first->second;
  }

 private:
  using Key = std::pair<u64, std::string_view>;  // a view of the entry's own bytes

  std::shared_mutex mutex_;
  std::map<Key, std::unique_ptr<LoadedFunction>> entries_;
};

}  // namespace samebits::runtime
