// Runs the trials on a GPU, and remembers their results.
#include "self_test/first_use.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/disk_cache.h"
#include "runtime/driver.h"
#include "runtime/environment.h"
#include "runtime/nvrtc.h"
#include "runtime/sources.h"
#include "samebits/self_test.h"
#include "samebits/text.h"
#include "self_test/trials.h"

namespace samebits {
namespace trials {
namespace {

namespace cu = runtime::cu;
using cu::driver;

/// Marks the thread while it lives, so that a trial's own call starts no trial.
struct InTrial {
  InTrial() { active = true; }
  ~InTrial() { active = false; }
  InTrial(const InTrial&) = delete;
  InTrial& operator=(const InTrial&) = delete;

  static inline thread_local bool active = false;
};

std::size_t index_of(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Trial::name);
  if (found == all().end()) fail(Error::Kind::value, "the self-test has no trial for an operator named \"", name, '"');
  return found - all().begin();
}

/// Whether any kernels have been run on such a GPU, whichever it runs now.
bool is_tested_model(const GpuInfo& gpu) {
  return std::ranges::any_of(runtime::architectures, [&](const runtime::Architecture& arch) {
    return arch.tested && arch.major == gpu.major && arch.minor == gpu.minor;
  });
}

/// One GPU's trials, which take turns on one stream and one block of memory. The stream is non-blocking, so it has no
/// tie to one that is being captured. Both last as long as the process, because `cuMemFree` may wait for every stream.
class Tester {
 public:
  explicit Tester(int index)
      : gpu_(cu::describe(index)),
        is_exempt_(is_tested_model(gpu_) || runtime::environment("SAMEBITS_SELF_TEST") == "0") {}

  static Tester& of(const runtime::Gpu& gpu) {
    static auto& testers = *new std::vector<std::atomic<Tester*>>(cu::device_count());
    static std::mutex creating;
    std::atomic<Tester*>& tester = testers[gpu.index()];
    if (tester == nullptr) {
      const std::scoped_lock lock(creating);
      if (tester == nullptr) tester = new Tester(gpu.index());
    }
    return *tester;
  }

  void require_pass(std::string_view name) {
    if (is_exempt_) return;
    const std::size_t index = index_of(name);
    Result& result = results_[index];
    if (result.passed || InTrial::active) return;

    const std::scoped_lock lock(turn_);
    if (result.passed) return;
    const std::string key = key_of(name);
    if (result.difference.empty() && !runtime::disk_cache::has_pass(key)) {
      result.difference = difference(all()[index]);
      if (result.difference.empty()) runtime::disk_cache::store_pass(key);
    }
    throw_if_wrong(name, result.difference);
    result.passed = true;
  }

  void run(const Trial& trial) {
    const std::scoped_lock lock(turn_);
    throw_if_wrong(trial.name, difference(trial));
  }

 private:
  /// A trial that could not run, as for lack of memory, leaves none. So the next call tries again.
  struct Result {
    std::atomic<bool> passed = false;
    std::string difference;
  };

  /// Everything that a pass depends on. The version stands for the planners, which are not among the sources.
  [[nodiscard]] std::string key_of(std::string_view name) const {
    return concat("self-test of ", name, "\nsamebits ", version(), "\nsources ", runtime::sources_digest(), "\nnvrtc ",
                  runtime::nvrtc::compiler().version, "\ndriver ", cu::version(), '\n', gpu_.name, '\n', gpu_.code,
                  '\n');
  }

  [[nodiscard]] std::string describe(std::string_view name) const {
    return concat("the self-test of ", name, " on ", Device::cuda(gpu_.index), " (", gpu_.name, ", ", gpu_.code, ")");
  }

  void throw_if_wrong(std::string_view name, const std::string& difference) const {
    if (difference.empty()) return;
    fail(Error::Kind::runtime, describe(name), " failed: ", difference,
         ". Run `samebits check`, and send its report to the maintainers");
  }

  std::string difference(const Trial& trial) try {
    const InTrial in_trial;
    Tensors expected;
    trial.call(expected).run();

    const cu::RelaxedCapture relaxed;
    if (stream_ == nullptr) driver().create_stream(&stream_, cu::non_blocking_stream);
    if (memory_ == 0) driver().allocate(&memory_, Tensors::capacity);
    Tensors found(Device::cuda(gpu_.index), reinterpret_cast<void*>(memory_));
    const Call call = trial.call(found);
    // A copy from pageable memory has read it on return, so an error below can't leave one reading a freed image.
    driver().copy_to_gpu(memory_, found.image().data(), Tensors::capacity, stream_);
    call.run({.stream = stream_, .workspace = found.workspace()});
    driver().copy_to_host(found.image().data(), memory_, Tensors::capacity, stream_);
    driver().stream_synchronize(stream_);
    return found.difference(expected, trial.tolerance);
  } catch (const Error& error) {
    fail(error.kind(), describe(trial.name), " could not run: ", error.what());
  }

  const GpuInfo gpu_;
  const bool is_exempt_;
  std::vector<Result> results_ = std::vector<Result>(all().size());

  std::mutex turn_;
  Stream stream_ = nullptr;
  u64 memory_ = 0;
};

}  // namespace

void require_pass(const runtime::Gpu& gpu, std::string_view name) { Tester::of(gpu).require_pass(name); }

}  // namespace trials

std::vector<std::string_view> self_test_operators() {
  std::vector<std::string_view> names;
  for (const trials::Trial& trial : trials::all()) names.push_back(trial.name);
  return names;
}

void self_test(std::string_view name, int gpu) {
  const trials::Trial& trial = trials::all()[trials::index_of(name)];
  const runtime::Gpu context(gpu, nullptr);
  trials::Tester::of(context).run(trial);
}

}  // namespace samebits
