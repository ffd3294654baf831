#include "runtime/architectures.h"

#include <string>

#include "runtime/environment.h"
#include "samebits/text.h"

namespace samebits::runtime {
namespace {

constexpr const char* opt_in = "SAMEBITS_ALLOW_UNTESTED";

const Architecture* find(int major, int minor) {
  for (const Architecture& arch : architectures) {
    if (arch.major == major && arch.minor == minor) return &arch;
  }
  return nullptr;
}

std::string listed(std::string (*describe)(const Architecture&)) {
  std::string text;
  for (const Architecture& arch : architectures) text += concat(text.empty() ? "" : ", ", describe(arch));
  return text;
}

}  // namespace

const Architecture& architecture_named(std::string_view name) {
  for (const Architecture& arch : architectures) {
    if (arch.name == name) return arch;
  }
  fail(Error::Kind::value, "arch is \"", name, "\", but there are kernels only for ",
       listed([](const Architecture& arch) { return concat('"', arch.name, '"'); }));
}

bool can_run(int major, int minor) {
  const Architecture* arch = find(major, minor);
  return arch != nullptr && (arch->tested || environment(opt_in) == "1");
}

const Architecture& architecture_to_run(std::string_view gpu, int major, int minor) {
  const Architecture* found = find(major, minor);
  if (found == nullptr) {
    fail(Error::Kind::unsupported, gpu, ", of compute capability ", major, '.', minor,
         ", but samebits has kernels only for ",
         listed([](const Architecture& arch) { return concat(arch.major, '.', arch.minor, " (", arch.gpus, ')'); }));
  }
  if (!can_run(major, minor)) {
    fail(Error::Kind::unsupported, gpu, ", and the kernels for ", found->name,
         " have been compiled but never run. `samebits check` tries each against FP64, and writes a report that you "
         "can send us. To use them, set ",
         opt_in, "=1");
  }
  return *found;
}

}  // namespace samebits::runtime
