#include "runtime/architectures.h"

#include <utility>

#include "runtime/environment.h"
#include "samebits/text.h"

namespace samebits::runtime {
namespace {

const Architecture& named(std::string_view argument, std::string_view name) {
  std::string names;
  for (const Architecture& arch : architectures) {
    if (arch.name == name) return arch;
    names += concat(names.empty() ? "" : ", ", '"', arch.name, '"');
  }
  fail(Error::Kind::value, argument, " is \"", name, "\", but there are kernels only for ", names);
}

bool is_own(const Architecture& arch, const Capability& gpu) {
  return arch.major == gpu.major && arch.minor == gpu.minor;
}

/// PTX without an architecture's own instructions also runs on every later one.
bool runs_portably(const Architecture& arch, const Capability& gpu) {
  return arch.portable() && std::pair(arch.major, arch.minor) <= std::pair(gpu.major, gpu.minor) &&
         1024 * arch.shared_kib <= gpu.shared_bytes;
}

/// The GPU's own kernels if they are tested or the user has opted in, and otherwise its own portable ones. A GPU
/// without a row takes the newest that fits, but no small chip's, which would leave most of its SMs idle.
const Architecture* best_for(const Capability& gpu) {
  const bool opted_in = environment("SAMEBITS_ALLOW_UNTESTED") == "1";
  const Architecture* best = nullptr;
  for (const Architecture& arch : architectures) {
    if (!arch.portable() && is_own(arch, gpu) && (arch.tested || opted_in)) return &arch;
    const bool is_better = best == nullptr || is_own(arch, gpu) || arch.most_sms >= best->most_sms;
    if (runs_portably(arch, gpu) && is_better) best = &arch;
  }
  return best;
}

}  // namespace

const Architecture& architecture_named(std::string_view name) { return named("arch", name); }

std::string Target::code() const {
  return from_ptx ? concat("compute_", arch->major, arch->minor) : std::string(arch->name);
}

Target target_of(std::string_view gpu, const Capability& capability) {
  const Architecture* best = best_for(capability);
  if (best == nullptr) {
    fail(Error::Kind::unsupported, gpu, ", of compute capability ", capability.major, '.', capability.minor,
         ", but samebits needs 8.0 (A100) or later");
  }
  const std::string wanted = environment("SAMEBITS_ARCH");
  const Architecture& arch = wanted.empty() ? *best : named("SAMEBITS_ARCH", wanted);
  if (&arch != best && !runs_portably(arch, capability)) {
    if (!arch.portable() && is_own(arch, capability)) {
      fail(Error::Kind::unsupported, "SAMEBITS_ARCH is ", wanted,
           ", whose kernels have been compiled but never run. To use them, also set SAMEBITS_ALLOW_UNTESTED=1");
    }
    std::string choices = best->portable() ? "" : concat(' ', best->name);
    for (const Architecture& other : architectures) {
      if (runs_portably(other, capability)) choices += concat(' ', other.name);
    }
    fail(Error::Kind::unsupported, "SAMEBITS_ARCH is ", wanted, ", but ", gpu, ", which runs only these:", choices);
  }
  return {&arch, !is_own(arch, capability)};
}

}  // namespace samebits::runtime
