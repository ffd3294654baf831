// An operator's call whose arguments have been checked. docs/runtime.md has the details.
#pragma once

#include <cstddef>
#include <functional>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "samebits/execution.h"
#include "samebits/kernels.h"
#include "samebits/tensor.h"

namespace samebits {

namespace ops {
class Operation;
}

/// Each operator has a function that checks its arguments and returns one of these, such as `gemm_call`. It holds a
/// copy of the arguments, and allocates nothing.
///
/// Only `run` needs the tensors' memory. For the queries a tensor may have a shape alone: null data counts as aligned.
class Call {
 public:
  /// Returns that many bytes of workspace.
  using Allocate = std::function<void*(std::size_t bytes)>;

  template <class Operation, class... Arguments>
  Call(std::string_view name, std::in_place_type_t<Operation> /*type*/, const Arguments&... arguments)
      : name_(name), operation_(new (storage_) Operation(arguments...)) {
    static_assert(sizeof(Operation) <= sizeof storage_ && std::is_trivially_destructible_v<Operation>);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// The operator's, such as "gemm".
  [[nodiscard]] std::string_view name() const { return name_; }

  /// Why the call would not run on an architecture such as "sm_90a", or by default on its tensors' device. It is empty
  /// if the call would run.
  [[nodiscard]] std::string refusal(std::string_view arch = {}) const;

  /// Enough workspace on any GPU, and 0 for tensors on the CPU. It depends on shapes, types and alignment, and on no
  /// array's values.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// Every kernel that the call may run, also with other numbers of rows, sequences or tokens.
  [[nodiscard]] std::vector<Kernel> kernels(std::string_view arch = default_arch) const;

  /// If the call needs a workspace and `execution` has none, `allocate` is asked for one.
  void run(const Execution& execution = {}, const Allocate& allocate = {}) const;

 private:
  alignas(std::max_align_t) std::byte storage_[8192];
  std::string_view name_;
  const ops::Operation* operation_;
};

}  // namespace samebits
