// A stand-in for libcuda.so.1 with one GPU, which interprets PTX. Every call has ended when it returns.
#include "runtime/driver.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <utility>

#include "control.h"
#include "machine/launch.h"

namespace samebits::emulated {
namespace {

namespace cu = runtime::cu;
using Id = cu::LaunchAttribute::Id;

constexpr int invalid_value = 1;
constexpr int invalid_image = 200;
constexpr int launch_failed = 719;
constexpr int not_supported = 801;
constexpr int default_shared_bytes = 48 * 1024;
constexpr std::align_val_t allocation_alignment{256};

struct Function {
  Program program;
  int most_dynamic_bytes = default_shared_bytes - static_cast<int>(program.resources.static_shared_bytes);
};

struct State {
  std::mutex mutex;
  std::deque<std::string> modules;
  std::deque<Function> functions;
  std::map<u64, Region> allocations;
  std::atomic<u64> seed = 0;
  std::atomic<u64> launches = 0;
};

State& state = *new State;  // it outlives the threads that run while the process exits
const auto primary_context = reinterpret_cast<cu::Context>(&state);

thread_local std::vector<Region> allowed;
thread_local Unfinished unfinished;
thread_local std::string last_error;
thread_local int context_depth = 0;
thread_local cu::CaptureMode capture_mode = cu::CaptureMode::global;

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

int number(const char* name, const char* otherwise) { return std::stoi(setting(name, otherwise)); }
int capability() { return number("EMULATED_GPU_CAPABILITY", "90"); }

/// A GPU without a row is like the others of its generation.
int most_shared_bytes() {
  int kib = 99;
  for (const runtime::Architecture& arch : runtime::architectures) {
    if (arch.major == capability() / 10 && arch.minor <= capability() % 10) kib = arch.shared_kib;
  }
  return 1024 * kib;
}

/// Sets an output parameter, and succeeds.
template <class T>
int give(T* out, const std::type_identity_t<T>& value) {
  *out = value;
  return 0;
}

/// Turns an exception into `code`, whose description is then its message.
int attempt(int code, const auto& work) try {
  work();
  return 0;
} catch (const std::exception& error) {
  last_error = error.what();
  return code;
}

std::vector<Region> regions_in_reach() {
  std::vector<Region> regions = allowed;
  const std::scoped_lock lock(state.mutex);
  for (const auto& [address, region] : state.allocations) regions.push_back(region);
  return regions;
}

u8* device_bytes(u64 address, u64 bytes, bool writes) {
  return GlobalMemory(regions_in_reach()).at(address, bytes, writes);
}

bool has(const cu::LaunchConfig& config, Id id) {
  return std::ranges::count(std::span(config.attributes, config.attribute_count), id, &cu::LaunchAttribute::id) > 0;
}

void check(const cu::LaunchConfig& config, const Function& function, const Launch& launch) {
  const Resources& resources = function.program.resources;
  if (has(config, Id::cluster_shape) || has(config, Id::preferred_cluster_shape)) fault("is launched in clusters");
  if (launch.overlap.previous != nullptr && resources.target < 90)
    fault("is launched with PDL, which its target lacks");
  if (std::cmp_greater(config.shared_bytes, function.most_dynamic_bytes)) {
    fault("has ", config.shared_bytes, " bytes of dynamic shared memory, but is allowed ", function.most_dynamic_bytes);
  }
  if (launch.blocks.count() == 0 || launch.blocks.x >> 31 != 0 || launch.threads.count() == 0 ||
      launch.threads.count() > resources.most_threads) {
    fault("has ", launch.blocks.count(), " blocks of ", launch.threads.count(), " threads, and allows ",
          resources.most_threads, " threads");
  }
}

void launch_kernel(const cu::LaunchConfig& config, const Function& function, void** arguments) try {
  const Resources& resources = function.program.resources;
  std::vector<Region> regions = regions_in_reach();
  for (const std::vector<u8>& variable : resources.globals) {
    const auto begin = reinterpret_cast<u64>(variable.data());
    regions.push_back({begin, begin + variable.size(), true, "a variable of the module"});
  }
  Launch launch = {.program = function.program,
                   .blocks = {config.grid[0], config.grid[1], config.grid[2]},
                   .threads = {config.block[0], config.block[1], config.block[2]},
                   .dynamic_shared_bytes = config.shared_bytes,
                   .parameters = std::vector<u8>(resources.parameter_bytes),
                   .memory = GlobalMemory(std::move(regions)),
                   .seed = state.seed++,
                   .overlap = {has(config, Id::programmatic_serialization) ? &unfinished : nullptr}};
  for (const Parameter& parameter : resources.parameters) {
    std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
  }
  check(config, function, launch);
  ++state.launches;
  run(launch);
} catch (const Fault& error) {
  fault(error.what(), "\nin ", function.program.name);
}

int lacks(const char* what) {
  return attempt(not_supported, [&] { fault("the emulated GPU has no ", what); });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void emulated_gpu_allow(const Region* regions, std::size_t count) {
  allowed.assign(regions, regions + count);
  unfinished = {};
}

void emulated_gpu_seed(u64 seed) { state.seed = seed; }
u64 emulated_gpu_launches() { return state.launches; }

int cuInit(u32 /*flags*/) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorName(int /*code*/, const char** name) { return give(name, "CUDA_ERROR_EMULATED"); }
int cuGetErrorString(int /*code*/, const char** words) { return give(words, last_error.c_str()); }

int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGet(int* device, int index) { return index == 0 ? give(device, 0) : lacks("second device"); }
int cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) { return give(bytes, 80UL << 30); }

int cuDeviceGetName(char* name, int size, int /*device*/) {
  return std::snprintf(name, size, "%s", setting("EMULATED_GPU_NAME", "Emulated H100")) < 0 ? invalid_value : 0;
}

int cuDeviceGetAttribute(int* value, cu::DeviceAttribute which, int /*device*/) {
  switch (which) {
    case cu::DeviceAttribute::sms: return give(value, number("EMULATED_GPU_SMS", "4"));
    case cu::DeviceAttribute::l2_bytes: return give(value, 50 << 20);
    case cu::DeviceAttribute::major: return give(value, capability() / 10);
    case cu::DeviceAttribute::minor: return give(value, capability() % 10);
    case cu::DeviceAttribute::max_shared_bytes: return give(value, most_shared_bytes());
  }
  return lacks("such attribute");
}

int cuDevicePrimaryCtxRetain(cu::Context* context, int /*device*/) { return give(context, primary_context); }
int cuCtxGetCurrent(cu::Context* context) { return give(context, context_depth > 0 ? primary_context : nullptr); }
int cuCtxPushCurrent_v2(cu::Context /*context*/) { return give(&context_depth, context_depth + 1); }

int cuCtxPopCurrent_v2(cu::Context* context) {
  --context_depth;
  return give(context, primary_context);
}

int cuStreamCreate(Stream* stream, u32 /*flags*/) { return give(stream, reinterpret_cast<Stream>(&state)); }
int cuStreamDestroy_v2(Stream /*stream*/) { return 0; }
int cuStreamGetCtx(Stream /*stream*/, cu::Context* context) { return give(context, primary_context); }
int cuStreamSynchronize(Stream /*stream*/) { return 0; }
int cuThreadExchangeStreamCaptureMode(cu::CaptureMode* mode) { return give(mode, std::exchange(capture_mode, *mode)); }

int cuMemAlloc_v2(u64* address, std::size_t bytes) {
  return attempt(invalid_value, [&] {
    void* data = operator new(bytes, allocation_alignment);
    fill_with_garbage(data, bytes, state.seed);
    *address = reinterpret_cast<u64>(data);
    const std::scoped_lock lock(state.mutex);
    state.allocations[*address] = {*address, *address + bytes, true, "an allocation"};
  });
}

int cuMemFree_v2(u64 address) {
  return attempt(invalid_value, [&] {
    const std::scoped_lock lock(state.mutex);
    if (state.allocations.erase(address) == 0) fault("that address was not allocated");
    operator delete(reinterpret_cast<void*>(address), allocation_alignment);
  });
}

int cuMemcpyHtoDAsync_v2(u64 to, const void* from, std::size_t bytes, Stream /*stream*/) {
  unfinished = {};  // a copy stands for the caller's kernels
  return attempt(invalid_value, [&] { std::memcpy(device_bytes(to, bytes, true), from, bytes); });
}

int cuMemcpyDtoHAsync_v2(void* to, u64 from, std::size_t bytes, Stream /*stream*/) {
  return attempt(invalid_value, [&] { std::memcpy(to, device_bytes(from, bytes, false), bytes); });
}

int cuMemsetD32Async(u64 address, u32 value, std::size_t count, Stream /*stream*/) {
  return attempt(invalid_value,
                 [&] { std::fill_n(reinterpret_cast<u32*>(device_bytes(address, 4 * count, true)), count, value); });
}

int cuModuleLoadData(const std::string** module, const char* image) {
  return attempt(invalid_image, [&] {
    if (std::string_view(image).starts_with("\177ELF"))
      fault("the emulated GPU runs only PTX: set SAMEBITS_ARCH to an older GPU's");
    const std::scoped_lock lock(state.mutex);
    *module = &state.modules.emplace_back(image);
  });
}

int cuModuleGetFunction(Function** function, const std::string* module, const char* symbol) {
  return attempt(invalid_image, [&] {
    Function loaded = {Program(*module, symbol)};
    const std::scoped_lock lock(state.mutex);
    *function = &state.functions.emplace_back(std::move(loaded));
  });
}

int cuFuncGetAttribute(int* value, cu::FunctionAttribute which, const Function* function) {
  if (which != cu::FunctionAttribute::static_shared_bytes) return lacks("such attribute");
  return give(value, static_cast<int>(function->program.resources.static_shared_bytes));
}

int cuFuncSetAttribute(Function* function, cu::FunctionAttribute which, int value) {
  if (which != cu::FunctionAttribute::max_dynamic_shared_bytes) return lacks("such attribute");
  const i64 total = i64{value} + function->program.resources.static_shared_bytes;
  return total > most_shared_bytes() ? lacks("room for so much shared memory")
                                     : give(&function->most_dynamic_bytes, value);
}

int cuLaunchKernelEx(const cu::LaunchConfig* config, const Function* function, void** arguments, void** /*extra*/) {
  return attempt(launch_failed, [&] { launch_kernel(*config, *function, arguments); });
}

int cuOccupancyMaxActiveClusters() { return lacks("clusters"); }
int cuTensorMapEncodeTiled() { return lacks("TMA"); }
int cuTensorMapReplaceAddress() { return lacks("TMA"); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace samebits::emulated
