#include "runtime/nvrtc.h"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <vector>

#include "runtime/environment.h"
#include "samebits/runtime.h"
#include "samebits/text.h"

namespace samebits::runtime::nvrtc {
namespace {

namespace fs = std::filesystem;

constexpr int oldest_major = 13;

std::mutex hint_mutex;
std::string hint;

/// Paths to try, in order. A bare name is for the loader to find.
std::vector<fs::path> candidates() {
  if (const std::string chosen = environment("SAMEBITS_NVRTC"); !chosen.empty()) return {chosen};

  std::vector<fs::path> paths;
  const auto add = [&](const fs::path& folder) {
    paths.push_back(folder / concat("libnvrtc.so.", oldest_major));
    paths.push_back(folder / "libnvrtc.so");  // a later toolkit
  };
  if (const std::scoped_lock lock(hint_mutex); !hint.empty()) add(hint);
  add({});
  if (const fs::path home = environment("CUDA_HOME"); !home.empty()) add(home / "lib64");
  add("/usr/local/cuda/lib64");
  return paths;
}

Compiler open(const fs::path& path) {
  Compiler api{.library = Library(path)};
  int major = 0;
  int minor = 0;
  api.get_version(&major, &minor);
  api.version = concat(major, '.', minor);
  if (major < oldest_major) fail(Error::Kind::unsupported, api.library.path(), " is version ", api.version);

  // NVRTC opens this file by its bare name, which outside the loader's path works only if it is already loaded.
  // If it is nowhere, a compile says so.
  const fs::path builtins = fs::path(api.library.path()).replace_filename("libnvrtc-builtins.so." + api.version);
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  return api;
}

Compiler find() {
  std::string reasons;
  for (const fs::path& path : candidates()) {
    try {
      return open(path);
    } catch (const Error& error) {
      reasons += concat("\n  ", error.what());
    }
  }
  fail(Error::Kind::unsupported, "GPU kernels need NVRTC ", oldest_major,
       " or newer: install the nvidia-cuda-nvrtc package or a CUDA toolkit, or set SAMEBITS_NVRTC to the path of "
       "libnvrtc. Tried:",
       reasons);
}

}  // namespace

const Compiler& compiler() {
  static const Compiler& api = *new Compiler(find());  // outlives any thread that compiles during exit
  return api;
}

void fail_call(const char* what, int code) { fail(Error::Kind::runtime, what, " failed with nvrtcResult ", code); }

}  // namespace samebits::runtime::nvrtc

void samebits::set_nvrtc_hint(std::string_view folder) {
  const std::scoped_lock lock(runtime::nvrtc::hint_mutex);
  runtime::nvrtc::hint = folder;
}
