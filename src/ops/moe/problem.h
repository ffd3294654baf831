#pragma once

#include <cstddef>
#include <vector>

#include "ops/gemm/checked_call.h"
#include "ops/moe/gpu/config.h"
#include "samebits/grouped_gemm.h"
#include "samebits/moe.h"

namespace samebits::ops::moe {

/// The arguments of one `grouped_gemm`.
struct Product {
  const char* names;  // of what stands for `a` and `b`
  Operand a;
  const Operand& b;
  MutableTensorView out;
  GemmOptions options;
};

/// A checked call, as its four steps. They hand on their results in scratch memory.
struct Problem {
  SortConfig sort_config;
  SortParams sort;
  RowGroups groups;
  Product gate_up;
  Product down;
  SumConfig sum_config;
  SumParams sum;
  std::size_t scratch_bytes = 0;  // a multiple of 16, without the products' own workspace

  [[nodiscard]] Device device() const { return groups.offsets.device; }
};

/// Checks devices, types, shapes and strides, and looks at no pointer. `scratch` is null for a query.
Problem describe(const Operand& x, const Experts& experts, const Routing& routing, const MutableTensorView& out,
                 const MoeOptions& options, void* scratch);

/// Both products, held to their own rules, such as which formats go together. It refers to the problem.
struct CheckedProducts {
  explicit CheckedProducts(const Problem& problem);

  [[nodiscard]] std::size_t workspace_bytes() const {
    return greater(gate_up.workspace_bytes(), down.workspace_bytes());
  }

  gemm::CheckedCall gate_up;
  gemm::CheckedCall down;
};

// The output is not empty, and the sort has pairs.

void sort_cpu(const Problem& problem);
void sum_cpu(const Problem& problem);
void sort_gpu(const Problem& problem, const Execution& execution);
void sum_gpu(const Problem& problem, const Execution& execution);

/// Those of the sort and the sum.
std::vector<Kernel> gpu_kernels(const Problem& problem);

}  // namespace samebits::ops::moe
