#include "runtime/plan.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "samebits/text.h"

namespace samebits::runtime {
namespace {

/// Where the workspace is taken to lie in a plan that has none. It is aligned, and no region's address is null.
constexpr u64 imagined_base = 4096;

int most_blocks(int max_sms) { return max_sms > 0 ? max_sms : std::numeric_limits<int>::max(); }

}  // namespace

Plan::Plan(const GpuTraits& traits, std::vector<Kernel>* kernels, int max_sms)
    : traits_(traits.limited_to(max_sms)),
      all_sms_(traits.sms),
      most_blocks_(most_blocks(max_sms)),
      kernels_(kernels),
      base_(imagined_base) {}

Plan::Plan(const Gpu& gpu, const Workspace& workspace, int max_sms) : Plan(gpu.traits(), nullptr, max_sms) {
  gpu_ = &gpu;
  restart(workspace);
}

void Plan::restart(const Workspace& workspace) {
  const auto address = reinterpret_cast<u64>(workspace.data);
  const bool usable = address != 0 && address % workspace_alignment == 0;
  base_ = usable ? address : imagined_base;
  capacity_ = usable ? static_cast<i64>(std::min<u64>(workspace.bytes, std::numeric_limits<i64>::max())) : 0;
  most_bytes_ = step_count_ = 0;
  allocator_ = Allocator<i64>();
  kept_ = Allocator<int>();
}

void* Plan::take_bytes(i64 bytes, int alignment) {
  if (on_cpu()) return host_memory_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  // The size must not depend on the workspace's address, so a stricter alignment than its own costs some slack.
  const i64 slack = bytes > 0 && alignment > workspace_alignment ? alignment : 0;
  const i64 offset = allocator_.take(round_up<i64>(bytes, alignment) + slack);
  most_bytes_ = std::max(most_bytes_, allocator_.end());
  return reinterpret_cast<void*>(round_up<u64>(base_ + offset, alignment));
}

void Plan::add_launch(KernelKey key, const LaunchShape& shape, const void* params, int bytes, int alignment) {
  if (lists()) add_to_list(key);
  if (!can_run()) return;
  add_step({.namer = key.namer,
            .config = static_cast<char*>(keep(key.config.data(), static_cast<int>(key.config.size()), alignof(i64))),
            .config_bytes = key.config.size(),
            .shape = static_cast<LaunchShape*>(keep(&shape, sizeof shape, alignof(LaunchShape))),
            .params = keep(params, bytes, alignment)});
}

void Plan::add_step(const Step& step) {
  if (step_count_ == max_steps) fail(Error::Kind::runtime, "a plan has more than ", max_steps, " steps");
  steps_[step_count_++] = step;
}

void* Plan::keep(const void* data, int bytes, int alignment) {
  const int offset = kept_.take(bytes, alignment);
  if (kept_.end() > std::ssize(arguments_)) fail(Error::Kind::runtime, "a plan has no room for its kernels' arguments");
  return std::memcpy(arguments_ + offset, data, bytes);
}

void Plan::add_to_list(KernelKey key) {
  Kernel kernel = key.kernel();
  if (std::ranges::find(*kernels_, kernel) == kernels_->end()) kernels_->push_back(std::move(kernel));
}

void Plan::throw_if_refused() const {
  if (!refusal_.empty()) throw Error(Error::Kind::unsupported, refusal_);
}

void Plan::run() const {
  Function functions[max_steps];
  for (int i = 0; i < step_count_; ++i) {
    const Step& step = steps_[i];
    functions[i] = step.namer != nullptr ? gpu_->find({step.namer, {step.config, step.config_bytes}}) : nullptr;
  }
  for (int i = 0; i < step_count_; ++i) {
    const Step& step = steps_[i];
    functions[i] != nullptr ? gpu_->launch(functions[i], *step.shape, step.params) : gpu_->zero_word(step.params);
  }
}

}  // namespace samebits::runtime
