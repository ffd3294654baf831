// The part of the CUDA driver's ABI that the library uses. tests/cpp/abi_test.cpp holds it to cuda.h.
#pragma once

#include <cstddef>
#include <string>

#include "common/base.h"
#include "runtime/architectures.h"
#include "runtime/library.h"
#include "samebits/execution.h"
#include "samebits/runtime.h"

namespace samebits::runtime::cu {

using Device = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

// NOLINTBEGIN(performance-enum-size): the ABI fixes it
enum class DeviceAttribute : u32 { sms = 16, l2_bytes = 38, major = 75, minor = 76, max_shared_bytes = 97 };
enum class FunctionAttribute : u32 { static_shared_bytes = 1, max_dynamic_shared_bytes = 8 };
enum class CaptureMode : u32 { global = 0, relaxed = 2 };

enum class Element : u32 { bytes1 = 0, bytes2 = 1, bytes4 = 2, bytes8 = 4 };  // the unsigned integers
enum class Interleave : u32 { none = 0 };
enum class Swizzle : u32 { none = 0, bytes32 = 1, bytes64 = 2, bytes128 = 3 };
enum class L2Promotion : u32 { bytes128 = 2, bytes256 = 3 };
enum class Fill : u32 { zeros = 0 };

struct LaunchAttribute {
  enum class Id : u32 { ignored = 0, cluster_shape = 4, programmatic_serialization = 6, preferred_cluster_shape = 11 };

  Id id;
  alignas(8) u32 value[16];
};
// NOLINTEND(performance-enum-size)

struct LaunchConfig {
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

inline constexpr u32 non_blocking_stream = 1;
inline constexpr int unsupported_ptx_version = 222;

/// Throws `Kind::runtime`: "`what` failed", and the driver's name and words for the code.
[[noreturn]] void fail_call(const char* what, int code);

template <class... Args>
using Call = EntryPoint<fail_call, Args...>;

struct Driver {
  Library library;

  Call<u32> init{library, "cuInit"};
  Call<int*> get_version{library, "cuDriverGetVersion"};
  Call<int, const char**> get_error_name{library, "cuGetErrorName"};
  Call<int, const char**> get_error_string{library, "cuGetErrorString"};

  Call<int*> device_count{library, "cuDeviceGetCount"};
  Call<Device*, int> device_get{library, "cuDeviceGet"};
  Call<char*, int, Device> device_name{library, "cuDeviceGetName"};
  Call<std::size_t*, Device> device_memory{library, "cuDeviceTotalMem_v2"};
  Call<int*, DeviceAttribute, Device> device_attribute{library, "cuDeviceGetAttribute"};

  Call<Context*, Device> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  Call<Context*> current_context{library, "cuCtxGetCurrent"};
  Call<Context> push_context{library, "cuCtxPushCurrent_v2"};
  Call<Context*> pop_context{library, "cuCtxPopCurrent_v2"};

  Call<Stream*, u32> create_stream{library, "cuStreamCreate"};
  Call<Stream, Context*> stream_context{library, "cuStreamGetCtx"};
  Call<Stream> stream_synchronize{library, "cuStreamSynchronize"};
  Call<CaptureMode*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};

  Call<u64*, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Call<u64, const void*, std::size_t, Stream> copy_to_gpu{library, "cuMemcpyHtoDAsync_v2"};
  Call<void*, u64, std::size_t, Stream> copy_to_host{library, "cuMemcpyDtoHAsync_v2"};

  Call<Module*, const void*> load_module{library, "cuModuleLoadData"};
  Call<Function*, Module, const char*> module_function{library, "cuModuleGetFunction"};
  Call<int*, FunctionAttribute, Function> get_function_attribute{library, "cuFuncGetAttribute"};
  Call<Function, FunctionAttribute, int> set_function_attribute{library, "cuFuncSetAttribute"};

  Call<const LaunchConfig*, Function, void**, void**> launch{library, "cuLaunchKernelEx"};
  Call<int*, Function, const LaunchConfig*> resident_clusters{library, "cuOccupancyMaxActiveClusters"};
  Call<u64, u32, std::size_t, Stream> set_words{library, "cuMemsetD32Async"};
  Call<TensorMap*, Element, u32, void*, const u64*, const u64*, const u32*, const u32*, Interleave, Swizzle,
       L2Promotion, Fill>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};
  Call<TensorMap*, void*> move_tensor_map{library, "cuTensorMapReplaceAddress"};
};

/// The driver, opened and initialized on first use. Throws `Kind::unsupported` if that fails.
const Driver& driver();

/// While it lives, this thread may make calls that a graph capture would otherwise take as an error.
class RelaxedCapture {
 public:
  RelaxedCapture() { api_.exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { api_.exchange_capture_mode.unchecked(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& api_ = driver();
  CaptureMode mode_ = CaptureMode::relaxed;
};

/// The newest CUDA that the driver runs, such as "13.0".
std::string version();

int device_count();
Device device_at(int index);
int attribute(Device device, DeviceAttribute which);
Capability capability_of(Device device);
GpuInfo describe(int index);

}  // namespace samebits::runtime::cu
