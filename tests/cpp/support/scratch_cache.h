#pragma once

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace samebits::test {

/// An empty folder that is the kernel cache while this object lives.
class ScratchCache {
 public:
  ScratchCache() {
    std::string pattern = std::filesystem::temp_directory_path() / "samebits-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("can't create " + pattern);
    folder_ = pattern;
    setenv("SAMEBITS_CACHE_DIR", folder_.c_str(), 1);
  }
  ~ScratchCache() {
    unsetenv("SAMEBITS_CACHE_DIR");
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  ScratchCache(const ScratchCache&) = delete;
  ScratchCache& operator=(const ScratchCache&) = delete;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

}  // namespace samebits::test
