// A libcuda.so.1 that runs nothing. It keeps the driver's rules about contexts and capture, and records what it is
// asked. Its memory is the host's.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "runtime/driver.h"

namespace samebits::fake {

namespace cu = runtime::cu;

inline constexpr int static_shared_bytes = 1024;

struct Model {
  const char* name;
  int major;
  int minor;
  int sms;
  int shared_kib;
};

/// A GPU keeps the kernels that it was first opened with, so tests that choose others take a spare.
enum Index : u8 {
  h100,
  small_h100,
  a100,
  b200,
  b300,
  spare_b200,
  l40s,
  rtx_50,
  orin,
  t4,
  spare_a100,
  spare_h100,
  future,
  rubin
};
inline constexpr Model gpus[] = {
    {"Fake H100", 9, 0, 132, 227},   {"Fake H100", 9, 0, 114, 227},   {"Fake A100", 8, 0, 108, 163},
    {"Fake B200", 10, 0, 148, 227},  {"Fake B300", 10, 3, 160, 227},  {"Fake B200", 10, 0, 148, 227},
    {"Fake L40S", 8, 9, 142, 99},    {"Fake RTX 50", 12, 0, 170, 99}, {"Fake Orin", 8, 7, 16, 163},
    {"Fake T4", 7, 5, 40, 64},       {"Fake A100", 8, 0, 108, 163},   {"Fake H100", 9, 0, 132, 227},
    {"Fake Future", 13, 0, 300, 99}, {"Fake Rubin", 10, 7, 224, 227}};

/// A GPU's primary context, and a stream in it, are both its index plus this.
inline constexpr u64 first_handle = 0x1000;
/// Added to the handle of a stream that `cuStreamCreate` made.
inline constexpr u64 created_stream = 0x100;

template <class Handle>
Handle handle_of(int gpu) {
  return reinterpret_cast<Handle>(first_handle + gpu);
}

struct Function {
  cu::Context context = nullptr;
  std::string symbol = {};
  int sm = 0;  // that it was compiled for, such as 90
  bool from_ptx = false;
  int max_dynamic_shared_bytes = 48 * 1024;
};

struct Launch {
  const Function* function = nullptr;
  cu::LaunchConfig config{};
  std::array<cu::LaunchAttribute, 3> attributes{};
  const void* params = nullptr;
};

struct Encoding {
  cu::Element element{};
  void* data = nullptr;
  std::array<u64, 4> extents{};
  std::array<u64, 3> strides{};
  std::array<u32, 4> box{};
  cu::Swizzle swizzle{};
};

/// What the calling thread has done.
struct Thread {
  std::array<cu::Context, 8> contexts{};  // a stack; entry 0 stays null
  int depth = 0;
  cu::CaptureMode capture_mode = cu::CaptureMode::global;
  bool capturing = false;
  Launch launch;
  int launches_on_callers_streams = 0;
  Encoding encoding;
  u64 encodings = 0;  // a map holds its address, and then this count as of its own encoding
  u64 zeroed = 0;
  int occupancy_queries = 0;
  int loads = 0;
  Function loaded;
  std::function<void(u8* image)> on_copy_to_host;  // stands for the kernels, by changing what is read back
  int copies_to_host = 0;
  bool out_of_memory = false;
  std::function<int()> on_load;  // gives a module load's result

  [[nodiscard]] cu::Context current() const { return contexts.at(depth); }
};

extern "C" Thread* fake_thread();

}  // namespace samebits::fake
