#include "tests/kernel.h"

#include <numeric>

#include "samebits/error.h"
#include "samebits/text.h"

namespace samebits::emulated::test {
namespace {

constexpr const char* prologue = R"(
.visible .entry planted(.param .u64 address) .maxntid 256, 1, 1 {
  .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, thread, warp, block; .reg .b64 %rd<4>, out, own;
  .shared .align 16 .b8 tile[1024];
  mov.u32 thread, %tid.x; shr.u32 warp, thread, 5; mov.u32 block, %ctaid.x;
  ld.param.u64 out, [address]; mad.wide.u32 own, thread, 4, out;
)";

cu::Function load(const Kernel& kernel, const std::string& body) {
  const std::string text = concat(".version 8.0\n.target sm_", kernel.target, "\n.address_size 64\n",
                                  kernel.declarations, prologue, body, "\nret; }");
  cu::Module module = nullptr;
  cu::Function function = nullptr;
  cu::driver().load_module(&module, text.c_str());
  cu::driver().module_function(&function, module, "planted");
  return function;
}

}  // namespace

std::vector<u32> Kernel::run() const {
  const cu::Driver& api = cu::driver();
  std::vector<u32> out(words);
  std::iota(out.begin(), out.end(), 0);
  u64 address = 0;
  api.allocate(&address, 4UL * words);
  api.copy_to_gpu(address, out.data(), 4UL * words, nullptr);
  const cu::LaunchAttribute attributes[] = {{attribute, {1, 1, 1}}};
  const cu::LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, dynamic_shared_bytes, nullptr, attributes, 1};
  void* arguments[] = {&address};
  for (const std::string& each : earlier) api.launch(&config, load(*this, each), arguments, nullptr);
  api.launch(&config, load(*this, body), arguments, nullptr);
  api.copy_to_host(out.data(), address, 4UL * words, nullptr);
  return out;
}

std::string Kernel::fault() const try {
  static_cast<void>(run());
  return {};
} catch (const Error& error) {
  return error.what();
}

}  // namespace samebits::emulated::test
