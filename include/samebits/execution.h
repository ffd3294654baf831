#pragma once

#include <cstddef>

struct CUstream_st;

namespace samebits {

/// A `cudaStream_t` or `CUstream`. Null is the legacy default stream.
using Stream = CUstream_st*;

/// Scratch memory on the call's GPU, aligned to 16 bytes. Its contents don't matter before a call, and mean nothing
/// after it. Each operator has a query for the size; the CPU back end needs none.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where and with what a call runs. Nothing here changes a result's bits.
///
/// A GPU call is asynchronous, never synchronizes, and can be captured in a graph. A CPU call returns when it is done.
struct Execution {
  Stream stream = nullptr;
  Workspace workspace = {};
  int max_sms = 0;  ///< the operator's main kernel uses at most this many SMs; 0 means all
};

}  // namespace samebits
