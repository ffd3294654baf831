// Compiling and the disk cache, with the real NVRTC.
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <vector>

#include "runtime/binary.h"
#include "samebits/samebits.h"
#include "support/child.h"
#include "support/refusal.h"
#include "support/scratch_cache.h"
#include "support/small_kernel.h"

namespace samebits {
namespace {

namespace fs = std::filesystem;
using test::fails;
using test::small_kernel;
using test::spawn;
using test::succeeds;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr std::string_view arch = "sm_90a";

/// Starts with one entry in the cache, `entry_`, which holds `expected_`.
class KernelCache : public testing::Test {
 protected:
  void SetUp() override {
    if (const NvrtcInfo nvrtc = nvrtc_info(); nvrtc.version.empty()) GTEST_SKIP() << nvrtc.error;
    expected_ = runtime::binary_of(small_kernel(), arch);
    ASSERT_THAT(files(), SizeIs(1));
    entry_ = files()[0];
  }

  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(cache_.folder()), {}}; }

  [[nodiscard]] bool right(const CompiledKernel& kernel) const { return kernel.cubin == expected_.compiled.cubin; }

  [[nodiscard]] bool recompiles() const {
    const CompiledKernel kernel = compile(small_kernel(), arch);
    return right(kernel) && !kernel.cached;
  }

  [[nodiscard]] bool hits() const {
    const std::int64_t before = compile_count();
    const CompiledKernel kernel = compile(small_kernel(), arch);
    return right(kernel) && kernel.cached && compile_count() == before;
  }

  test::ScratchCache cache_;
  runtime::Binary expected_;
  fs::path entry_;
};

TEST_F(KernelCache, AnEntryHoldsWhatTheCompilerGave) {
  EXPECT_FALSE(expected_.compiled.cached);
  EXPECT_THAT(expected_.compiled.cubin, testing::StartsWith("\177ELF"));
  EXPECT_THAT(expected_.compiled.cubin, HasSubstr(expected_.symbol));
  EXPECT_THAT(expected_.compiled.log, HasSubstr("registers"));

  const runtime::Binary again = runtime::binary_of(small_kernel(), arch);
  EXPECT_TRUE(again.compiled.cached);
  EXPECT_TRUE(right(again.compiled));
  EXPECT_EQ(again.symbol, expected_.symbol);
  EXPECT_EQ(again.compiled.log, expected_.compiled.log);
}

TEST_F(KernelCache, ASecondProcessCompilesNothing) {
  EXPECT_TRUE(succeeds(spawn([&] { return hits(); })));
}

TEST_F(KernelCache, TheKeyCoversConfigArchitectureAndOptions) {
  const std::int64_t before = compile_count();
  EXPECT_FALSE(compile(small_kernel(DType::f16), arch).cached);
  EXPECT_FALSE(compile(small_kernel(), "sm_100a").cached);
  setenv("SAMEBITS_BOUNDED_WAITS", "1", 1);
  EXPECT_FALSE(compile(small_kernel(), arch).cached);
  unsetenv("SAMEBITS_BOUNDED_WAITS");
  EXPECT_EQ(compile_count(), before + 3);
  EXPECT_TRUE(hits());
}

TEST_F(KernelCache, PtxIsAnEntryOfItsOwnAndEndsAsTheDriverNeeds) {
  EXPECT_THAT(compile(small_kernel(), "sm_80").cubin, testing::StartsWith("\177ELF"));
  for (const bool cached : {false, true}) {
    const CompiledKernel kernel = compile(small_kernel(), "compute_80");
    EXPECT_EQ(kernel.cached, cached);
    EXPECT_THAT(kernel.cubin, HasSubstr(".target sm_80"));
    EXPECT_EQ(kernel.cubin.back(), '\0');
  }
}

TEST_F(KernelCache, SixteenProcessesShareAnEmptyCache) {
  fs::remove_all(cache_.folder());
  std::array<pid_t, 16> children{};
  for (pid_t& child : children) child = spawn([&] { return right(compile(small_kernel(), arch)) && hits(); });
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_THAT(files(), ElementsAre(entry_));
}

TEST_F(KernelCache, ThreadsCompileAtOnce) {
  fs::remove(entry_);
  std::vector<std::future<CompiledKernel>> results;
  for (const DType type : {DType::e4m3, DType::f16, DType::f32, DType::e4m3}) {
    results.push_back(std::async(std::launch::async, compile, small_kernel(type), arch));
  }
  EXPECT_TRUE(right(results[0].get()));
  EXPECT_TRUE(right(results[3].get()));
  EXPECT_NE(results[1].get().cubin, results[2].get().cubin);
  EXPECT_THAT(files(), SizeIs(3));
}

TEST_F(KernelCache, ATruncatedEntryIsReplaced) {
  const std::uintmax_t whole = fs::file_size(entry_);
  for (const std::uintmax_t size : {whole - 1, whole / 2, std::uintmax_t{0}}) {
    fs::resize_file(entry_, size);
    EXPECT_TRUE(recompiles()) << size;
    EXPECT_TRUE(hits()) << size;
  }
}

TEST_F(KernelCache, ADamagedEntryIsReplaced) {
  std::fstream(entry_, std::ios::in | std::ios::out).seekp(-1000, std::ios::end) << "damage";
  EXPECT_TRUE(recompiles());
  EXPECT_TRUE(hits());
}

TEST_F(KernelCache, AnotherKeysEntryIsNotUsed) {
  fs::remove(entry_);
  compile(small_kernel(DType::f16), arch);
  fs::rename(files().at(0), entry_);
  EXPECT_TRUE(recompiles());
}

TEST_F(KernelCache, AFailedRenameLeavesNothingBehind) {
  fs::remove(entry_);
  fs::create_directories(entry_ / "in the way");
  EXPECT_TRUE(recompiles());
  EXPECT_THAT(files(), ElementsAre(entry_));
}

TEST_F(KernelCache, AReadOnlyFolderIsReadAndNotWritten) {
  constexpr uid_t nobody = 65534;
  fs::permissions(entry_, fs::perms{0444});
  fs::permissions(cache_.folder(), fs::perms{0555});
  EXPECT_TRUE(succeeds(spawn([&] {
    if (geteuid() == 0 && setuid(nobody) != 0) return false;  // root may write anywhere
    return hits() && !compile(small_kernel(DType::f16), arch).cubin.empty();
  })));
  fs::permissions(cache_.folder(), fs::perms::owner_all);
  EXPECT_THAT(files(), ElementsAre(entry_));
}

TEST_F(KernelCache, IsPrivateUnderAnyUmask) {
  const fs::path folder = cache_.folder() / "new" / "cache";
  setenv("SAMEBITS_CACHE_DIR", folder.c_str(), 1);
  EXPECT_TRUE(succeeds(spawn([&] {
    umask(0);
    return recompiles();
  })));
  EXPECT_EQ(fs::status(folder.parent_path()).permissions(), fs::perms{0700});
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms{0700});
  EXPECT_EQ(fs::status(folder / entry_.filename()).permissions(), fs::perms{0600});
}

TEST_F(KernelCache, AnEntryInASharedFolderIsReadableAndNotWritable) {
  fs::remove(entry_);
  fs::permissions(cache_.folder(), fs::perms{0777});
  EXPECT_TRUE(succeeds(spawn([&] {
    umask(0);
    return recompiles() && hits();
  })));
  EXPECT_EQ(fs::status(entry_).permissions(), fs::perms{0644});
}

TEST_F(KernelCache, AStrangersEntryInAFolderThatAnyoneCanWriteIsNotUsed) {
  constexpr uid_t nobody = 65534;
  if (chown(entry_.c_str(), nobody, nobody) != 0) GTEST_SKIP() << "only root can give a file away";
  EXPECT_TRUE(hits());
  fs::permissions(cache_.folder(), fs::perms{0777});
  EXPECT_TRUE(recompiles());
}

TEST_F(KernelCache, AFullFolderLeavesNothingBehind) {
  const rlimit half = {fs::file_size(entry_) / 2, fs::file_size(entry_) / 2};
  fs::remove(entry_);
  EXPECT_TRUE(succeeds(spawn([&] {
    // Past this limit a write fails, as it does on a full disk.
    return std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &half) == 0 && recompiles();
  })));
  EXPECT_THAT(files(), IsEmpty());
}

TEST_F(KernelCache, NeedsNoFolderAndNoNvcc) {
  setenv("SAMEBITS_CACHE_DIR", (entry_ / "under a file").c_str(), 1);
  EXPECT_TRUE(recompiles());
  EXPECT_TRUE(succeeds(spawn([&] { return clearenv() == 0 && cache_folder().empty() && recompiles(); })));
}

TEST_F(KernelCache, AFailedCompileGivesTheLogAndStoresNothing) {
  const Kernel missing = {"missing", "ops/repack/gpu/repack.cuh", "no_such_kernel<1>"};
  EXPECT_THAT([&] { compile(missing, arch); }, fails(Error::Kind::runtime, "no_such_kernel", "error"));
  EXPECT_THAT([] { compile(small_kernel(), "hopper"); }, fails(Error::Kind::value, "arch", "hopper", "sm_90a"));
  EXPECT_THAT(files(), ElementsAre(entry_));
}

TEST(CacheFolder, FollowsTheEnvironment) {
  EXPECT_TRUE(succeeds(spawn([] {
    const auto with = [](const char* name, const char* value) {
      setenv(name, value, 1);
      return cache_folder();
    };
    return clearenv() == 0 && with("HOME", "/home/a") == "/home/a/.cache/samebits" &&
           with("XDG_CACHE_HOME", "/caches") == "/caches/samebits" && with("SAMEBITS_CACHE_DIR", "/mine") == "/mine" &&
           with("SAMEBITS_CACHE_DIR", "") == "/caches/samebits";
  })));
}

}  // namespace
}  // namespace samebits
