// How an operator whose kernels differ between architectures chooses among them.
#pragma once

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

    std::string others;
    for (const Architecture& other : runtime::architectures) {
      if (supports(problem, other)) others += concat(others.empty() ? "" : ", ", other.name);
    }
    plan.refuse(concat(support.lacks, " has no kernel for ", arch.name, " (", arch.gpus, "); it runs on ", others,
                       " and on the CPU"));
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
};

}  // namespace samebits::ops
