// Linked into the test build of the Python extension, where calls on CPU tensors run on the emulated GPU.
//
// The linker's --wrap sends the library's references to three functions here. This file is compiled without access
// control, so that the library needs no hook.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>
#include <string_view>

#include "control.h"
#include "ops/operation.h"
#include "runtime/library.h"
#include "samebits/text.h"

namespace samebits::emulated {

void* real_dlopen(const char* file, int flags) asm("__real_dlopen");
void* wrapped_dlopen(const char* file, int flags) asm("__wrap_dlopen");
void real_writes(check::Footprint* self, const check::Named& view) asm("__real_" WRITES_SYMBOL);
void wrapped_writes(check::Footprint* self, const check::Named& view) asm("__wrap_" WRITES_SYMBOL);
void real_run(const Call* self, const Execution& execution, const Call::Allocate& allocate) asm("__real_" RUN_SYMBOL);
void wrapped_run(const Call* self, const Execution& execution,
                 const Call::Allocate& allocate) asm("__wrap_" RUN_SYMBOL);

namespace {

/// emulation.py has the same numbers.
enum class Mode : u8 { cpu, emulate, compare };
std::atomic<Mode> mode = Mode::emulate;

/// A bit for each entry of the latest footprint that is written.
thread_local u32 written_entries = 0;

void allow(const std::vector<Region>& regions) {
  static const auto function =
      reinterpret_cast<decltype(&emulated_gpu_allow)>(runtime::Library(DRIVER_PATH).symbol("emulated_gpu_allow"));
  function(regions.data(), regions.size());
}

std::vector<Region> regions_of(const Call& call) {
  check::Footprint memory;
  written_entries = 0;
  call.operation_->list_memory(memory);
  std::vector<Region> regions;
  for (std::size_t i = 0; i < memory.count_; ++i) {
    const auto& entry = memory.entries_[i];
    regions.push_back({entry.begin, entry.end, (written_entries >> i & 1) != 0, entry.view.name});
  }
  return regions;
}

/// The same operation, which `Call::run` takes to be on the GPU.
class OnGpu final : public ops::Operation {
 public:
  explicit OnGpu(const Operation* inner) : Operation(Device::cuda()), inner_(inner) {}
  void list_memory(check::Footprint& memory) const override { inner_->list_memory(memory); }
  void plan(ops::Plan& plan) const override { inner_->plan(plan); }

 private:
  const Operation* inner_;
};

/// The workspace is full of garbage, and aligned no better than is promised.
void emulate(const Call& call, const Execution& execution, std::vector<Region> regions) {
  std::unique_ptr<u8[]> workspace;
  const auto allocate = [&](std::size_t bytes) {
    workspace = std::make_unique_for_overwrite<u8[]>(bytes + 48);
    const u64 begin = round_up<u64>(reinterpret_cast<u64>(workspace.get()), 32) + 16;
    fill_with_garbage(reinterpret_cast<void*>(begin), bytes, std::popcount(bytes));
    regions.push_back({begin, begin + bytes, true, "the workspace"});
    allow(regions);
    return reinterpret_cast<void*>(begin);
  };
  allow(regions);
  const Call on_gpu = ops::make_call<OnGpu>(call.name_, call.operation_);
  real_run(&on_gpu, {.max_sms = execution.max_sms}, allocate);
}

/// The bytes of each region that is written.
using Snapshot = std::vector<std::vector<u8>>;

Snapshot snapshot_of(const std::vector<Region>& regions) {
  Snapshot snapshot;
  for (const Region& region : regions) {
    snapshot.emplace_back(reinterpret_cast<u8*>(region.begin),
                          reinterpret_cast<u8*>(region.writable ? region.end : region.begin));
  }
  return snapshot;
}

std::string kernel_names(const Call& call) {
  std::string names;
  for (const Kernel& kernel : call.kernels(runtime::Gpu(0, nullptr).traits().arch->name)) names += "\n  " + kernel.name;
  return names;
}

void compare(const Call& call, const Execution& execution, const std::vector<Region>& regions) {
  const Snapshot before = snapshot_of(regions);
  real_run(&call, execution, {});
  const Snapshot expected = snapshot_of(regions);
  for (std::size_t i = 0; i < regions.size(); ++i)
    std::ranges::copy(before[i], reinterpret_cast<u8*>(regions[i].begin));
  emulate(call, execution, regions);

  for (std::size_t i = 0; i < regions.size(); ++i) {
    const auto* actual = reinterpret_cast<const u8*>(regions[i].begin);
    const auto [of_cpu, of_gpu] = std::mismatch(expected[i].begin(), expected[i].end(), actual);
    if (of_cpu == expected[i].end()) continue;
    fail(Error::Kind::runtime, "byte ", of_gpu - actual, " of ", regions[i].name, " is ", int{*of_gpu},
         " on the emulated GPU and ", int{*of_cpu}, " on the CPU. The call's kernels are among:", kernel_names(call));
  }
}

}  // namespace

/// The driver is opened by its path and has no soname, so nothing else in the process finds it.
void* wrapped_dlopen(const char* file, int flags) {
  return real_dlopen(file != nullptr && std::string_view(file) == "libcuda.so.1" ? DRIVER_PATH : file, flags);
}

void wrapped_writes(check::Footprint* self, const check::Named& view) {
  const std::size_t entry = self->count_;
  real_writes(self, view);
  if (self->count_ > entry) written_entries |= 1U << entry;
}

void wrapped_run(const Call* self, const Execution& execution, const Call::Allocate& allocate) {
  if (mode == Mode::cpu || self->operation_->device().is_cuda()) return real_run(self, execution, allocate);
  mode == Mode::compare ? compare(*self, execution, regions_of(*self)) : emulate(*self, execution, regions_of(*self));
}

/// Returns the previous mode.
extern "C" [[gnu::visibility("default")]] int emulated_gpu_exchange_mode(int next) {
  return static_cast<int>(mode.exchange(static_cast<Mode>(next)));
}

}  // namespace samebits::emulated
