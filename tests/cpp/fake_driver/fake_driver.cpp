#include "fake_driver.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

namespace samebits::fake {
namespace {

constexpr int invalid_value = 1;
constexpr int out_of_memory = 2;
constexpr int invalid_image = 200;
constexpr int invalid_context = 201;
constexpr int invalid_handle = 400;
constexpr int not_supported = 801;
constexpr int capture_unsupported = 900;

thread_local Thread thread;

cu::Context context_of(Stream stream) {
  return stream != nullptr ? reinterpret_cast<cu::Context>(reinterpret_cast<u64>(stream) & ~created_stream)
                           : thread.current();
}

const Model& model_of(cu::Context context) { return gpus[reinterpret_cast<u64>(context) - first_handle]; }

bool is_created(Stream stream) { return (reinterpret_cast<u64>(stream) & created_stream) != 0; }

/// The result of a call that needs a context, and that a capture allows only in relaxed mode.
int unsafe_call() {
  if (thread.current() == nullptr) return invalid_context;
  return thread.capturing && thread.capture_mode != cu::CaptureMode::relaxed ? capture_unsupported : 0;
}

/// The same for a call that waits for a stream. Any but a created one may be the one that is being captured.
int waiting_call(Stream stream) {
  return thread.capturing && !is_created(stream) ? capture_unsupported : unsafe_call();
}

/// Sets an output parameter, and succeeds.
template <class T>
int give(T* out, const std::type_identity_t<T>& value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {

Thread* fake_thread() { return &thread; }

int cuInit(u32 /*flags*/) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13020); }
int cuGetErrorName(int /*code*/, const char** name) { return give(name, "CUDA_ERROR_FAKE"); }
int cuGetErrorString(int /*code*/, const char** words) { return give(words, "the fake driver refused"); }

int cuDeviceGetCount(int* count) { return give(count, std::size(gpus)); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) { return give(bytes, 80UL << 30); }

int cuDeviceGetName(char* name, int size, int device) {
  return std::snprintf(name, size, "%s", gpus[device].name) < 0 ? invalid_value : 0;
}

int cuDeviceGetAttribute(int* value, cu::DeviceAttribute which, int device) {
  switch (which) {
    case cu::DeviceAttribute::sms: return give(value, gpus[device].sms);
    case cu::DeviceAttribute::l2_bytes: return give(value, 50 << 20);
    case cu::DeviceAttribute::major: return give(value, gpus[device].major);
    case cu::DeviceAttribute::minor: return give(value, gpus[device].minor);
    case cu::DeviceAttribute::max_shared_bytes: return give(value, 1024 * gpus[device].shared_kib);
  }
  return invalid_value;
}

int cuDevicePrimaryCtxRetain(cu::Context* context, int device) { return give(context, handle_of<cu::Context>(device)); }
int cuCtxGetCurrent(cu::Context* context) { return give(context, thread.current()); }
int cuCtxPushCurrent_v2(cu::Context context) { return give(&thread.contexts.at(++thread.depth), context); }
int cuCtxPopCurrent_v2(cu::Context* context) { return give(context, thread.contexts.at(thread.depth--)); }

int cuStreamGetCtx(Stream stream, cu::Context* context) { return give(context, context_of(stream)); }
int cuStreamSynchronize(Stream stream) { return waiting_call(stream); }

int cuStreamCreate(Stream* stream, u32 flags) {
  if (flags != cu::non_blocking_stream) return invalid_value;
  return give(stream, reinterpret_cast<Stream>(reinterpret_cast<u64>(thread.current()) | created_stream));
}

int cuMemAlloc_v2(u8** address, std::size_t bytes) {
  static std::mutex mutex;
  static std::deque<std::vector<u8>> blocks;
  if (thread.out_of_memory) return out_of_memory;
  const std::scoped_lock lock(mutex);
  *address = blocks.emplace_back(bytes).data();
  return unsafe_call();
}

int cuMemcpyHtoDAsync_v2(u8* to, const u8* from, std::size_t bytes, Stream stream) {
  std::memcpy(to, from, bytes);
  return waiting_call(stream);
}

int cuMemcpyDtoHAsync_v2(u8* to, const u8* from, std::size_t bytes, Stream stream) {
  std::memcpy(to, from, bytes);
  ++thread.copies_to_host;
  if (thread.on_copy_to_host) thread.on_copy_to_host(to);
  return waiting_call(stream);
}

int cuThreadExchangeStreamCaptureMode(cu::CaptureMode* mode) {
  return give(mode, std::exchange(thread.capture_mode, *mode));
}

int cuModuleLoadData(cu::Context* module, const char* image) {
  if (const int code = unsafe_call(); code != 0) return code;
  if (std::string_view(image, 4) == "\177ELF") {
    thread.loaded = {.sm = static_cast<u8>(image[49])};  // the second byte of the ELF header's flags
  } else if (const char* target = std::strstr(image, ".target sm_")) {
    thread.loaded = {.sm = static_cast<int>(std::strtol(std::strchr(target, '_') + 1, nullptr, 10)), .from_ptx = true};
  } else {
    return invalid_image;
  }
  ++thread.loads;
  *module = thread.current();
  return thread.on_load ? thread.on_load() : 0;
}

int cuModuleGetFunction(Function** function, cu::Context module, const char* symbol) {
  static std::mutex mutex;
  static std::deque<Function> functions;
  const std::scoped_lock lock(mutex);
  thread.loaded.context = module;
  thread.loaded.symbol = symbol;
  return give(function, &functions.emplace_back(thread.loaded));
}

int cuFuncGetAttribute(int* value, cu::FunctionAttribute which, Function* /*function*/) {
  return which == cu::FunctionAttribute::static_shared_bytes ? give(value, static_shared_bytes) : invalid_value;
}

int cuFuncSetAttribute(Function* function, cu::FunctionAttribute which, int value) {
  if (which != cu::FunctionAttribute::max_dynamic_shared_bytes) return invalid_value;
  if (value + static_shared_bytes > 1024 * model_of(function->context).shared_kib) return invalid_value;
  return give(&function->max_dynamic_shared_bytes, value);
}

int cuOccupancyMaxActiveClusters(int* clusters, const Function* /*function*/, const cu::LaunchConfig* config) {
  ++thread.occupancy_queries;
  return give(clusters, 120 / static_cast<int>(config->attributes[1].value[0]));
}

int cuLaunchKernelEx(const cu::LaunchConfig* config, const Function* function, void** arguments, void** /*extra*/) {
  if (thread.current() == nullptr) return invalid_context;
  if (function->context != thread.current() || context_of(config->stream) != thread.current()) return invalid_handle;
  if (std::cmp_greater(config->shared_bytes, function->max_dynamic_shared_bytes)) return invalid_value;
  if (config->attribute_count > 0 && model_of(function->context).major < 9) return not_supported;
  if (!is_created(config->stream)) ++thread.launches_on_callers_streams;
  thread.launch = {.function = function, .config = *config, .params = arguments[0]};
  std::copy_n(config->attributes, config->attribute_count, thread.launch.attributes.begin());
  return 0;
}

int cuMemsetD32Async(u64 address, u32 value, std::size_t count, Stream /*stream*/) {
  return value == 0 && count == 1 ? give(&thread.zeroed, address) : invalid_value;
}

int cuTensorMapEncodeTiled(TensorMap* map, cu::Element element, u32 rank, void* data, const u64* extents,
                           const u64* strides, const u32* box, const u32* /*steps*/, cu::Interleave /*interleave*/,
                           cu::Swizzle swizzle, cu::L2Promotion /*promotion*/, cu::Fill /*fill*/) {
  if (thread.current() == nullptr) return invalid_context;
  const bool aligned = reinterpret_cast<u64>(map) % 64 == 0 && reinterpret_cast<u64>(data) % 16 == 0;
  if (rank != 4 || !aligned || std::any_of(box, box + 4, [](u32 extent) { return extent == 0 || extent > 256; }) ||
      std::any_of(strides, strides + 3, [](u64 stride) { return stride % 16 != 0 || stride >> 40 != 0; })) {
    return invalid_value;
  }
  thread.encoding = {element,
                     data,
                     {extents[0], extents[1], extents[2], extents[3]},
                     {strides[0], strides[1], strides[2]},
                     {box[0], box[1], box[2], box[3]},
                     swizzle};
  return give(map, {{reinterpret_cast<u64>(data), ++thread.encodings}});
}

int cuTensorMapReplaceAddress(TensorMap* map, void* data) {
  if (thread.current() == nullptr) return invalid_context;
  const bool aligned = reinterpret_cast<u64>(map) % 64 == 0 && reinterpret_cast<u64>(data) % 16 == 0;
  return aligned ? give(&map->opaque[0], reinterpret_cast<u64>(data)) : invalid_value;
}

}  // extern "C"
}  // namespace samebits::fake
