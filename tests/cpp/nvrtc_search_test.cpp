// NVRTC stays loaded once it is found, so every search here runs in a child process.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "samebits/samebits.h"
#include "support/child.h"
#include "support/scratch_cache.h"
#include "support/small_kernel.h"

namespace samebits {
namespace {

namespace fs = std::filesystem;
using test::spawn;
using test::succeeds;

/// `library_` is a link to this machine's NVRTC, in a folder that the loader does not search.
class NvrtcSearch : public testing::Test {
 protected:
  void SetUp() override {
    const bool found = succeeds(spawn([&] {
      const fs::path real = nvrtc_info().path;
      if (real.empty()) return false;
      for (const fs::directory_entry& file : fs::directory_iterator(real.parent_path())) {
        const std::string name = file.path().filename();
        if (name.starts_with("libnvrtc-builtins")) fs::create_symlink(file, folder_ / name);
      }
      fs::create_symlink(real, library_);
      return true;
    }));
    if (!found) GTEST_SKIP() << "no NVRTC";
    unsetenv("SAMEBITS_NVRTC");
  }

  [[nodiscard]] bool compiles_with_the_link() const {
    return nvrtc_info().path == library_ && !compile(test::small_kernel(), "sm_90a").cubin.empty();
  }

  test::ScratchCache cache_;
  fs::path folder_ = cache_.folder();
  fs::path library_ = folder_ / "libnvrtc.so.13";
};

TEST_F(NvrtcSearch, TheHintComesBeforeTheSystem) {
  EXPECT_TRUE(succeeds(spawn([&] {
    set_nvrtc_hint(folder_.string());
    return compiles_with_the_link();
  })));
}

TEST_F(NvrtcSearch, TheEnvironmentOverridesTheHintAndAFailureIsNotFinal) {
  EXPECT_TRUE(succeeds(spawn([&] {
    set_nvrtc_hint(folder_.string());
    setenv("SAMEBITS_NVRTC", "/nowhere/libnvrtc.so.13", 1);
    const bool missing = nvrtc_info().version.empty();
    setenv("SAMEBITS_NVRTC", library_.c_str(), 1);
    return missing && compiles_with_the_link();
  })));
}

}  // namespace
}  // namespace samebits
