// Running a call, sizing its workspace and listing its kernels, which all follow from its plan.
#include "samebits/call.h"

#include <algorithm>
#include <array>
#include <exception>
#include <optional>

#include "ops/operation.h"
#include "samebits/text.h"
#include "self_test/first_use.h"

namespace samebits {

using ops::Plan;

namespace ops {
// CMake writes this file, with a line for each folder that has an api.cpp.
#define SB_OPERATOR(name)                \
  namespace name {                       \
  void list_representatives(Plan& plan); \
  }
#include "operators.inc"
#undef SB_OPERATOR
}  // namespace ops

namespace {

/// The architectures of a family share their planners, and none needs more workspace than the one with the most SMs.
constexpr auto largest_of_each_family = [] {
  std::array<const runtime::Architecture*, runtime::families> largest = {};
  std::array<int, runtime::families> sms = {};
  for (const runtime::Architecture& arch : runtime::architectures) {
    const auto family = static_cast<int>(arch.family);
    if (arch.most_sms < sms[family]) continue;
    sms[family] = arch.most_sms;
    largest[family] = &arch;
  }
  return largest;
}();

}  // namespace

std::vector<Kernel> representative_kernels(std::string_view arch) {
  std::vector<Kernel> kernels;
  Plan plan(runtime::architecture_named(arch), &kernels);
#define SB_OPERATOR(name) ops::name::list_representatives(plan);
#include "operators.inc"
  return kernels;
}

std::string Call::refusal(std::string_view arch) const {
  const Device device = operation_->device();
  const runtime::Architecture* target = arch.empty() ? nullptr : &runtime::architecture_named(arch);
  try {
    check::Footprint memory(check::Footprint::Nulls::skipped);
    operation_->list_memory(memory);
    if (target == nullptr && !device.is_cuda()) return {};
    Plan plan(target != nullptr ? *target : *runtime::Gpu(device.index, nullptr).traits().arch);
    operation_->plan(plan);
    return plan.refusal();
  } catch (const Error& error) {
    return error.what();
  }
}

std::size_t Call::workspace_bytes() const {
  if (!operation_->device().is_cuda()) return 0;
  std::optional<std::size_t> most;
  std::exception_ptr failure;
  for (const runtime::Architecture* arch : largest_of_each_family) {
    try {
      Plan plan(*arch);
      operation_->plan(plan);
      most = std::max(most.value_or(0), plan.workspace_bytes());
    } catch (const Error&) {  // a tuning may suit only some architectures
      if (!failure) failure = std::current_exception();
    }
  }
  if (!most) std::rethrow_exception(failure);
  return *most;
}

std::vector<Kernel> Call::kernels(std::string_view arch) const {
  std::vector<Kernel> kernels;
  Plan plan(runtime::architecture_named(arch), &kernels);
  operation_->plan(plan);
  plan.throw_if_refused();
  return kernels;
}

void Call::run(const Execution& execution, const Allocate& allocate) const {
  check::Footprint memory;
  operation_->list_memory(memory);
  if (execution.max_sms < 0) {
    fail(Error::Kind::value, "max_sms is ", execution.max_sms, "; it must be positive, or 0 for all");
  }
  if (!operation_->device().is_cuda()) {
    Plan plan;
    return operation_->plan(plan);
  }

  const runtime::Gpu gpu(operation_->device().index, execution.stream);
  Workspace workspace = execution.workspace;
  Plan plan(gpu, workspace, execution.max_sms);
  operation_->plan(plan);
  plan.throw_if_refused();
  if (plan.workspace_bytes() > 0 && workspace.data == nullptr && allocate) {
    workspace = {allocate(plan.workspace_bytes()), plan.workspace_bytes()};
    plan.restart(workspace);
    operation_->plan(plan);
  }
  memory.uses(workspace, plan.workspace_bytes());
  if (!gpu.traits().arch->tested) trials::require_pass(gpu, name_);
  plan.run();
}

}  // namespace samebits
