// Holds the library's own declarations of the driver and NVRTC to a toolkit's headers.
#include <gtest/gtest.h>

#ifndef CUDA_DRIVER_STUB

TEST(Abi, MatchesTheToolkit) { GTEST_SKIP() << "the build found no CUDA 13 toolkit"; }

#else

#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "runtime/driver.h"
#include "runtime/nvrtc.h"

namespace samebits::runtime {
namespace {

/// What matters of a parameter's type: how many pointers deep it is, and the size of any number at the end.
template <class T>
std::string passing() {
  if constexpr (std::is_pointer_v<T>) return passing<std::remove_cv_t<std::remove_pointer_t<T>>>() + '*';
  if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) return std::to_string(sizeof(T));
  return "";
}

template <class Result, class... Args>
std::string signature(Result (*)(Args...)) {
  return ((passing<Result>() + ' ') + ... + (passing<Args>() + ' '));
}

// The headers rename a function to its current version with a macro, which has to be expanded before it is quoted.
#define QUOTE(text) #text
#define EXPECT_DECLARES(ours, theirs)       \
  EXPECT_STREQ((ours).name, QUOTE(theirs)); \
  EXPECT_EQ(signature((ours).unchecked), signature(static_cast<decltype(&(theirs))>(nullptr))) << (ours).name

#define EXPECT_VALUE(ours, theirs) EXPECT_EQ(static_cast<int>(ours), static_cast<int>(theirs))

TEST(Abi, DriverFunctions) {
  const cu::Driver api{.library = Library(CUDA_DRIVER_STUB)};
  EXPECT_DECLARES(api.init, cuInit);
  EXPECT_DECLARES(api.get_version, cuDriverGetVersion);
  EXPECT_DECLARES(api.get_error_name, cuGetErrorName);
  EXPECT_DECLARES(api.get_error_string, cuGetErrorString);
  EXPECT_DECLARES(api.device_count, cuDeviceGetCount);
  EXPECT_DECLARES(api.device_get, cuDeviceGet);
  EXPECT_DECLARES(api.device_name, cuDeviceGetName);
  EXPECT_DECLARES(api.device_memory, cuDeviceTotalMem);
  EXPECT_DECLARES(api.device_attribute, cuDeviceGetAttribute);
  EXPECT_DECLARES(api.retain_primary_context, cuDevicePrimaryCtxRetain);
  EXPECT_DECLARES(api.current_context, cuCtxGetCurrent);
  EXPECT_DECLARES(api.push_context, cuCtxPushCurrent);
  EXPECT_DECLARES(api.pop_context, cuCtxPopCurrent);
  EXPECT_DECLARES(api.allocate, cuMemAlloc);
  EXPECT_DECLARES(api.copy_to_gpu, cuMemcpyHtoDAsync);
  EXPECT_DECLARES(api.copy_to_host, cuMemcpyDtoHAsync);
  EXPECT_DECLARES(api.create_stream, cuStreamCreate);
  EXPECT_DECLARES(api.stream_context, cuStreamGetCtx);
  EXPECT_DECLARES(api.stream_synchronize, cuStreamSynchronize);
  EXPECT_DECLARES(api.exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  EXPECT_DECLARES(api.load_module, cuModuleLoadData);
  EXPECT_DECLARES(api.module_function, cuModuleGetFunction);
  EXPECT_DECLARES(api.get_function_attribute, cuFuncGetAttribute);
  EXPECT_DECLARES(api.set_function_attribute, cuFuncSetAttribute);
  EXPECT_DECLARES(api.launch, cuLaunchKernelEx);
  EXPECT_DECLARES(api.resident_clusters, cuOccupancyMaxActiveClusters);
  EXPECT_DECLARES(api.set_words, cuMemsetD32Async);
  EXPECT_DECLARES(api.encode_tensor_map, cuTensorMapEncodeTiled);
  EXPECT_DECLARES(api.move_tensor_map, cuTensorMapReplaceAddress);
}

TEST(Abi, DriverConstants) {
  EXPECT_VALUE(cu::DeviceAttribute::sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_VALUE(cu::DeviceAttribute::l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  EXPECT_VALUE(cu::DeviceAttribute::major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_VALUE(cu::DeviceAttribute::minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_VALUE(cu::DeviceAttribute::max_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_VALUE(cu::FunctionAttribute::static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  EXPECT_VALUE(cu::FunctionAttribute::max_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_VALUE(cu::non_blocking_stream, CU_STREAM_NON_BLOCKING);
  EXPECT_VALUE(cu::unsupported_ptx_version, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  EXPECT_VALUE(cu::CaptureMode::global, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_VALUE(cu::CaptureMode::relaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_VALUE(cu::Element::bytes1, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  EXPECT_VALUE(cu::Element::bytes2, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_VALUE(cu::Element::bytes4, CU_TENSOR_MAP_DATA_TYPE_UINT32);
  EXPECT_VALUE(cu::Element::bytes8, CU_TENSOR_MAP_DATA_TYPE_UINT64);
  EXPECT_VALUE(cu::Interleave::none, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_VALUE(cu::Swizzle::none, CU_TENSOR_MAP_SWIZZLE_NONE);
  EXPECT_VALUE(cu::Swizzle::bytes32, CU_TENSOR_MAP_SWIZZLE_32B);
  EXPECT_VALUE(cu::Swizzle::bytes64, CU_TENSOR_MAP_SWIZZLE_64B);
  EXPECT_VALUE(cu::Swizzle::bytes128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_VALUE(cu::L2Promotion::bytes128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  EXPECT_VALUE(cu::L2Promotion::bytes256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  EXPECT_VALUE(cu::Fill::zeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  EXPECT_VALUE(cu::LaunchAttribute::Id::ignored, CU_LAUNCH_ATTRIBUTE_IGNORE);
  EXPECT_VALUE(cu::LaunchAttribute::Id::cluster_shape, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_VALUE(cu::LaunchAttribute::Id::preferred_cluster_shape, CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION);
  EXPECT_VALUE(cu::LaunchAttribute::Id::programmatic_serialization,
               CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST(Abi, DriverStructs) {
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(sizeof(cu::LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(cu::LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(cu::LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(cu::LaunchConfig, grid), offsetof(CUlaunchConfig, gridDimX));
  EXPECT_EQ(offsetof(cu::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(cu::LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(cu::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(cu::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(cu::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
}

TEST(Abi, NvrtcFunctions) {
  const nvrtc::Compiler& api = nvrtc::compiler();
  EXPECT_DECLARES(api.get_version, nvrtcVersion);
  EXPECT_DECLARES(api.create, nvrtcCreateProgram);
  EXPECT_DECLARES(api.destroy, nvrtcDestroyProgram);
  EXPECT_DECLARES(api.add_name, nvrtcAddNameExpression);
  EXPECT_DECLARES(api.compile, nvrtcCompileProgram);
  EXPECT_DECLARES(api.lowered_name, nvrtcGetLoweredName);
  EXPECT_DECLARES(api.log_size, nvrtcGetProgramLogSize);
  EXPECT_DECLARES(api.log, nvrtcGetProgramLog);
  EXPECT_DECLARES(api.cubin_size, nvrtcGetCUBINSize);
  EXPECT_DECLARES(api.cubin, nvrtcGetCUBIN);
  EXPECT_DECLARES(api.ptx_size, nvrtcGetPTXSize);
  EXPECT_DECLARES(api.ptx, nvrtcGetPTX);
}

}  // namespace
}  // namespace samebits::runtime

#endif
