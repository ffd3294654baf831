// The part of NVRTC's ABI that the library uses. tests/cpp/abi_test.cpp holds it to nvrtc.h.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/library.h"

namespace samebits::runtime::nvrtc {

using Program = struct OpaqueProgram*;

/// Throws `Kind::runtime`.
[[noreturn]] void fail_call(const char* what, int code);

template <class... Args>
using Call = EntryPoint<fail_call, Args...>;

struct Compiler {
  Library library;
  std::string version = {};  // such as "13.0"

  Call<int*, int*> get_version{library, "nvrtcVersion"};
  Call<Program*, const char*, const char*, int, const char* const*, const char* const*> create{library,
                                                                                               "nvrtcCreateProgram"};
  Call<Program*> destroy{library, "nvrtcDestroyProgram"};
  Call<Program, const char*> add_name{library, "nvrtcAddNameExpression"};
  Call<Program, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Call<Program, const char*, const char**> lowered_name{library, "nvrtcGetLoweredName"};
  Call<Program, std::size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Call<Program, char*> log{library, "nvrtcGetProgramLog"};
  Call<Program, std::size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Call<Program, char*> cubin{library, "nvrtcGetCUBIN"};
  Call<Program, std::size_t*> ptx_size{library, "nvrtcGetPTXSize"};
  Call<Program, char*> ptx{library, "nvrtcGetPTX"};
};

/// NVRTC, found on first use. Throws `Kind::unsupported`, with every place that it tried, and tries again next time.
const Compiler& compiler();

}  // namespace samebits::runtime::nvrtc
