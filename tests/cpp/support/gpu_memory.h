// Memory on GPU 0, for programs that are built without a CUDA toolkit.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/driver.h"
#include "runtime/gpu.h"
#include "samebits/runtime.h"

namespace samebits::test {

inline bool has_gpu() {
  const DriverInfo info = driver_info();
  return !info.gpus.empty() && info.gpus[0].supported;
}

/// The driver's functions that only tests and benchmarks call.
struct ExtraCalls {
  template <class... Args>
  using Call = runtime::cu::Call<Args...>;
  runtime::Library library = runtime::cu::driver().library;

  Call<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  Call<void*> free{library, "cuMemFree_v2"};
  Call<void*, const void*, std::size_t> copy{library, "cuMemcpy"};
  Call<Stream*, u32> create_stream{library, "cuStreamCreate"};
  Call<Stream, runtime::cu::CaptureMode> begin_capture{library, "cuStreamBeginCapture_v2"};
  Call<Stream, void**> end_capture{library, "cuStreamEndCapture"};
  Call<void**, void*, u64> instantiate_graph{library, "cuGraphInstantiateWithFlags"};
  Call<void*, Stream> launch_graph{library, "cuGraphLaunch"};
};

/// A copy of a host vector. Its transfers are ordered with every stream that is not marked non-blocking.
template <class T>
class GpuVector {
 public:
  explicit GpuVector(const std::vector<T>& host) : size_(host.size()) {
    const runtime::Gpu context(0, nullptr);
    calls_.allocate(&data_, bytes() + 1);  // the driver refuses 0 bytes
    if (size_ > 0) calls_.copy(data_, host.data(), bytes());
  }
  ~GpuVector() {
    const runtime::Gpu context(0, nullptr);
    calls_.free.unchecked(data_);
  }
  GpuVector(const GpuVector&) = delete;
  GpuVector& operator=(const GpuVector&) = delete;

  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(T); }

  [[nodiscard]] std::vector<T> read() const {
    const runtime::Gpu context(0, nullptr);
    std::vector<T> host(size_);
    if (size_ > 0) calls_.copy(host.data(), data_, bytes());
    return host;
  }

 private:
  ExtraCalls calls_;
  void* data_ = nullptr;
  std::size_t size_;
};

}  // namespace samebits::test
