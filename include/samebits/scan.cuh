// `scan` for your own operator and value type. It is the library's kernel, compiled by your nvcc, and needs no library
// to link. Compile for sm_80 or later, with C++20 and --expt-relaxed-constexpr: the CMake target samebits::scan adds
// both.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "samebits/scan.cuh needs compute capability 8.0: compile with -arch=sm_80 or later"
#endif

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "samebits/detail/ops/scan/gpu/custom.cuh"
#include "samebits/error.h"

namespace samebits {
namespace ops::scan {

inline void require(bool holds, const char* name, std::int64_t value, const char* rule) {
  if (!holds) throw Error(Error::Kind::value, name + (" is " + std::to_string(value)) + "; it must " + rule);
}

template <class T>
void check_arrays(const T* in, const T* out, std::int64_t count) {
  const auto from = reinterpret_cast<std::int64_t>(in);
  const auto to = reinterpret_cast<std::int64_t>(out);
  const auto bytes = static_cast<std::int64_t>(count * sizeof(T));
  require(in != nullptr && from % alignof(T) == 0, "in", from, "be an address that is aligned to its type");
  require(out != nullptr && to % alignof(T) == 0, "out", to, "be an address that is aligned to its type");
  require(from == to || from + bytes <= to || to + bytes <= from, "out", to, "equal in, or not overlap it");
}

/// The current GPU, and the code that it runs.
struct Target {
  int sms = 0;
  int shared_bytes = 0;  // that one block may have
  int capability = 0;    // that the code was compiled for, which may be an older GPU's

  cudaError_t ask(const void* kernel) {
    int device = 0;
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaGetDevice(&device);
    if (status == cudaSuccess) status = cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    if (status == cudaSuccess)
      status = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
    capability = attributes.ptxVersion;
    return status;
  }

  /// A launch may start while the stream's previous kernel drains, but only if its code has the wait for that one.
  template <class... Arguments>
  cudaError_t launch(void (*kernel)(Arguments...), int blocks, int threads, int cluster, int bytes, cudaStream_t stream,
                     const Arguments&... arguments) const {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    const unsigned count = cluster > 1 ? 2 : capability >= 90 ? 1 : 0;
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), static_cast<std::size_t>(bytes),
                                       stream,       attributes,    count};
    const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    return status != cudaSuccess ? status : cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

/// Launches the kernels for `params`, which lack only their counts of tiles.
template <bool Portable, class T, class Op>
cudaError_t launch_scan(const Target& target, Params params, const Custom<T, Op>& monoid, const Maybe<T>& init,
                        cudaStream_t stream) {
  constexpr SharedLayout shared = Custom<T, Op>::template shared<Portable>;
  constexpr int bytes = shared.bytes();
  require(bytes <= target.shared_bytes, "sizeof(T)", sizeof(T),
          "be smaller for this GPU's shared memory. Up to 128 bytes fit in code that was compiled for the GPU itself");
  // A single row never gets packed where there are clusters, and elsewhere one kernel serves all lengths.
  const Tiling tiling = Portable ? Tiling::chained : tiling_for(params.layout, target.sms);
  params.count_tiles(tiling, target.sms);
  const int on_an_sm = lesser(shared.blocks_per_sm(), blocks_that_fit(bytes, target.shared_bytes / 1024));
  const auto blocks = static_cast<int>(lesser<i64>(params.tiles, i64{target.sms} * on_an_sm));
  if (tiling == Tiling::cluster) {
    return target.launch(scan_custom<T, Op, Tiling::cluster>, blocks, block_threads, blocks, bytes, stream, params,
                         monoid, init);
  }
  const cudaError_t status =
      target.launch(prepare_custom<false>, params.prepare_blocks, prepare_threads, 1, 0, stream, params);
  if (status != cudaSuccess) return status;
  return target.launch(scan_custom<T, Op, Tiling::chained>, blocks, block_threads, 1, bytes, stream, params, monoid,
                       init);
}

/// A scan with an `init` is exclusive.
template <class T, class Op>
cudaError_t scan_with(void* workspace, std::size_t& workspace_bytes, const T* in, T* out, Op op, Maybe<T> init,
                      std::int64_t count, cudaStream_t stream) {
  static_assert(std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T> && sizeof(T) <= 256,
                "a scan's values must be trivially copyable, default-constructible, and at most 256 bytes");
  require(count >= 0 && count <= max_length, "count", count, "be from 0 to 33 * 2^33");
  Params params;
  params.states = TileStates(workspace, count, words_of(sizeof(Maybe<T>)));
  const auto needed = static_cast<std::size_t>(params.states.bytes(0));
  if (workspace == nullptr) workspace_bytes = needed;
  if (workspace == nullptr || count == 0) return cudaSuccess;
  const auto address = reinterpret_cast<std::int64_t>(workspace);
  require(address % 8 == 0, "workspace", address, "be an address that is aligned to 8 bytes");
  require(workspace_bytes >= needed, "workspace_bytes", workspace_bytes, "be what a call with a null workspace gives");
  check_arrays(in, out, count);

  Target target;
  const cudaError_t status = target.ask(reinterpret_cast<const void*>(scan_custom<T, Op, Tiling::chained>));
  if (status != cudaSuccess) return status;

  params.layout.along = {count, {1, 1}};
  params.x = in;
  params.out = out;
  params.exclusive = init.present;
  const Custom<T, Op> monoid = {op};
  return is_portable(target.capability) ? launch_scan<true>(target, params, monoid, init, stream)
                                        : launch_scan<false>(target, params, monoid, init, stream);
}

}  // namespace ops::scan

/// out[i] = in[0] ∘ … ∘ in[i], where a ∘ b is `op(a, b)`. It takes the arguments of `cub::DeviceScan::InclusiveScan`.
///
/// With a null `workspace`, it only sets `workspace_bytes`. `op` must be associative, but need not commute or have an
/// identity: it is only ever applied to neighbouring ranges of the input, in the fixed order of docs/numerics.md. `out`
/// may be `in`. Bad arguments throw `Error`; the result is that of the CUDA calls.
template <class T, class Op>
cudaError_t inclusive_scan(void* workspace, std::size_t& workspace_bytes, const T* in, T* out, Op op,
                           std::int64_t count, cudaStream_t stream = nullptr) {
  return ops::scan::scan_with(workspace, workspace_bytes, in, out, op, {}, count, stream);
}

/// out[0] = init, and out[i] = init ∘ (in[0] ∘ … ∘ in[i − 1]), in the manner of `cub::DeviceScan::ExclusiveScan`.
template <class T, class Op>
cudaError_t exclusive_scan(void* workspace, std::size_t& workspace_bytes, const T* in, T* out, Op op,
                           const std::type_identity_t<T>& init, std::int64_t count, cudaStream_t stream = nullptr) {
  return ops::scan::scan_with(workspace, workspace_bytes, in, out, op, {init, true}, count, stream);
}

}  // namespace samebits
