// How an operator whose kernels differ between architectures chooses among them.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "ops/operation.h"
#include "samebits/text.h"

namespace samebits::ops {

/// An operator's kernels for one family of architectures.
template <class Problem>
struct Backend {
  struct Support {
    std::string lacks;  // the kind of call that has no kernel, such as "attention over a paged cache"
    explicit operator bool() const { return lacks.empty(); }
  };

  static Support supports_all(const Problem& /*problem*/, const Architecture& /*arch*/) { return {}; }

  Support (*supports)(const Problem& problem, const Architecture& arch);
  /// The problem is supported, and may be empty.
  void (*plan)(const Problem& problem, Plan& plan);
  /// Lists every kernel template, with each of its options at least once.
  void (*list_representatives)(Plan& plan);
};

template <class Problem>
struct Backends {
  const char* name;
  void (*run_cpu)(const Problem& problem);
  std::array<const Backend<Problem>*, runtime::families> gpu;  // in the order of `runtime::Family`; null if absent

  void plan(const Problem& problem, Plan& plan) const {
    if (plan.on_cpu()) return run_cpu(problem);
    const Architecture& arch = plan.arch();
    const auto support = supports(problem, arch);
    if (support) return of(arch)->plan(problem, plan);
    // Another family's kernel would run, but it need not have the bits of the calls that this one must agree with.
    plan.refuse(
        concat(support.lacks, " has no kernel for ", arch.name, " (", arch.gpus, "); ", alternatives(problem, arch)));
  }

  void list_representatives(Plan& plan) const {
    if (const auto* backend = of(plan.arch())) backend->list_representatives(plan);
  }

 private:
  [[nodiscard]] const Backend<Problem>* of(const Architecture& arch) const {
    return gpu[static_cast<int>(arch.family)];
  }

  [[nodiscard]] Backend<Problem>::Support supports(const Problem& problem, const Architecture& arch) const {
    if (of(arch) == nullptr) return {name};
    return of(arch)->supports(problem, arch);
  }

  /// Where a call that `arch` refuses does run.
  [[nodiscard]] std::string alternatives(const Problem& problem, const Architecture& arch) const {
    const bool portably = std::ranges::all_of(runtime::architectures, [&](const Architecture& other) {
      return !other.portable() || supports(problem, other);
    });
    std::string others;
    for (const Architecture& other : runtime::architectures) {
      if (supports(problem, other) && !(portably && other.portable())) others += concat("on ", other.name, ", ");
    }
    if (portably) others += "on the portable back end, ";
    if (!others.empty()) others.replace(others.size() - 2, 2, " and ");
    const bool opted_in = !arch.portable() && !arch.tested;
    return concat("it runs ", others, "on the CPU",
                  portably && opted_in ? ". To run it on that GPU, unset SAMEBITS_ALLOW_UNTESTED" : "");
  }
};

}  // namespace samebits::ops
