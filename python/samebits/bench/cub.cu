// CUB's default inclusive sum, which is not deterministic. With a null workspace, each sets `bytes` and does no more.
#include <cub/device/device_scan.cuh>

extern "C" int sum_float32(void* workspace, size_t* bytes, const float* in, float* out, int count, void* stream) {
  return cub::DeviceScan::InclusiveSum(workspace, *bytes, in, out, count, static_cast<cudaStream_t>(stream));
}

extern "C" int sum_float64(void* workspace, size_t* bytes, const double* in, double* out, int count, void* stream) {
  return cub::DeviceScan::InclusiveSum(workspace, *bytes, in, out, count, static_cast<cudaStream_t>(stream));
}
