// Instantiates samebits/scan.cuh for test_scan_header.py, which calls these through ctypes.
#include <samebits/scan.cuh>

namespace {

/// It has no identity and doesn't commute. Joining two that are not neighbours is flagged for good.
struct Interval {
  int begin, end, flagged;
};

__device__ int strangers_joined = 0;  // even if the result is thrown away

struct Join {
  __device__ Interval operator()(Interval a, Interval b) const {
    const bool strangers = a.end != b.begin || a.begin >= a.end || b.begin >= b.end;
    if (strangers) atomicAdd(&strangers_joined, 1);
    return {a.begin, b.end, a.flagged | b.flagged | strangers};
  }
};

/// Too large for shared memory.
struct Permutation {
  int of[8];
};

struct Compose {
  __device__ Permutation operator()(const Permutation& a, const Permutation& b) const {
    Permutation both;
    for (int i = 0; i < 8; ++i) both.of[i] = b.of[a.of[i]];
    return both;
  }
};

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};

/// Returns null, or what went wrong. `init` is on the host, and makes the scan exclusive.
template <class T, class Op>
const char* scan(void* workspace, std::size_t* bytes, const void* in, void* out, const void* init, long count) try {
  const auto* from = static_cast<const T*>(in);
  auto* to = static_cast<T*>(out);
  const cudaError_t status = init == nullptr ? samebits::inclusive_scan(workspace, *bytes, from, to, Op{}, count)
                                             : samebits::exclusive_scan(workspace, *bytes, from, to, Op{},
                                                                        *static_cast<const T*>(init), count);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
} catch (const samebits::Error& error) {
  static std::string message;
  return (message = error.what()).c_str();
}

}  // namespace

extern "C" {
auto* join = scan<Interval, Join>;
auto* compose = scan<Permutation, Compose>;
auto* plus = scan<float, Plus>;

int count_strangers() {
  int count = -1;
  cudaMemcpyFromSymbol(&count, strangers_joined, sizeof count);
  return count;
}
}
