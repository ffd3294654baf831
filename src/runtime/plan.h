// A call's launches and its workspace's layout. Planning touches no memory on a GPU, so it can also stop short of
// running: that is how a workspace is sized and how kernels are listed.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "common/allocator.h"
#include "runtime/gpu.h"

namespace samebits::runtime {

class Plan {
 public:
  /// For the CPU, whose back ends compute at once. Its workspace is on the heap.
  Plan() {}  // NOLINT(modernize-use-equals-default): that would clear the buffers
  /// For a GPU at hand. It can run if the workspace turns out to be enough.
  Plan(const Gpu& gpu, const Workspace& workspace, int max_sms);
  /// For an imagined GPU, by default an architecture's largest. `kernels` receives those that the plan names.
  explicit Plan(const GpuTraits& traits, std::vector<Kernel>* kernels = nullptr, int max_sms = 0);
  explicit Plan(const Architecture& arch, std::vector<Kernel>* kernels = nullptr)
      : Plan({.sms = arch.most_sms, .l2_bytes = i64{arch.l2_mib} << 20, .arch = &arch}, kernels) {}
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] bool on_cpu() const { return traits_.arch == nullptr; }
  [[nodiscard]] const Architecture& arch() const { return *traits_.arch; }
  /// With only the SMs that `Execution::max_sms` allows.
  [[nodiscard]] const GpuTraits& traits() const { return traits_; }
  [[nodiscard]] int all_sms() const { return all_sms_; }
  /// For a kernel that loops over its work: `wanted` blocks, or fewer if `Execution::max_sms` says so.
  [[nodiscard]] int blocks(i64 wanted) const { return static_cast<int>(lesser<i64>(wanted, most_blocks_)); }
  /// Tells GPUs apart, for a cache of plans. It is -1 for an imagined one.
  [[nodiscard]] int gpu_index() const { return gpu_ != nullptr ? gpu_->index() : -1; }

  /// A region of the workspace. What a plan takes must not depend on the number of SMs, since callers size the
  /// workspace without a GPU.
  template <class T = std::byte>
  T* take(i64 count, int alignment = workspace_alignment) {
    return static_cast<T*>(take_bytes(count * static_cast<i64>(sizeof(T)), alignment));
  }

  /// Whatever `add_launches` takes is free again for the launches that follow.
  void with_temporary_workspace(const auto& add_launches) {
    const Allocator<i64> before = allocator_;
    add_launches();
    allocator_ = before;
  }

  /// Adds a launch of a kernel whose one argument is `params`.
  template <class Config, class Params>
  void launch(const Config& config, const LaunchShape& shape, const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params> && alignof(Params) <= alignof(TensorMap));
    add_launch(KernelKey(config), shape, static_cast<const void*>(&params), sizeof params, alignof(Params));
  }

  /// Adds a step that sets one 32-bit word to 0.
  void zero_word(void* address) { add_step({nullptr, nullptr, 0, nullptr, address}); }

  /// Whether the kernels are being listed. A back end then also names those that other sizes would launch.
  [[nodiscard]] bool lists() const { return kernels_ != nullptr; }
  template <class Config>
  void list(const Config& config) {
    if (lists()) add_to_list(KernelKey(config));
  }

  /// See `Gpu::tensor_map`. In a plan that can't run, the result means nothing.
  [[nodiscard]] TensorMap tensor_map(const View4& view, const std::array<int, 4>& box, int l2_fetch_bytes = 128) const {
    return can_run() ? gpu_->tensor_map(view, box, l2_fetch_bytes) : TensorMap();
  }

  /// See `Gpu::resident_clusters`.
  template <class Config>
  [[nodiscard]] int resident_clusters(const Config& config, const LaunchShape& shape) const {
    return gpu_ != nullptr ? gpu_->resident_clusters(gpu_->function(config), shape) : all_sms_ / shape.cluster;
  }

  /// Records that the architecture has no kernel for the call.
  void refuse(std::string reason) { refusal_ = std::move(reason); }
  [[nodiscard]] const std::string& refusal() const { return refusal_; }
  void throw_if_refused() const;

  [[nodiscard]] std::size_t workspace_bytes() const { return static_cast<std::size_t>(most_bytes_); }
  /// Forgets all steps, so that they can be planned again in this workspace.
  void restart(const Workspace& workspace);
  /// Loads every kernel, and then launches them in order.
  void run() const;

 private:
  static constexpr int workspace_alignment = 16;
  static constexpr int max_steps = 32;

  /// Without a kernel, it zeroes the word at `params`. It has no initializers, so that a plan is quick to make.
  struct Step {
    Kernel (*namer)(const void* config);
    const char* config;
    std::size_t config_bytes;
    const LaunchShape* shape;
    void* params;
  };

  [[nodiscard]] bool can_run() const { return gpu_ != nullptr && most_bytes_ <= capacity_; }
  void* take_bytes(i64 bytes, int alignment);
  void add_launch(KernelKey key, const LaunchShape& shape, const void* params, int bytes, int alignment);
  void add_step(const Step& step);
  void add_to_list(KernelKey key);
  void* keep(const void* data, int bytes, int alignment);

  const Gpu* gpu_ = nullptr;
  GpuTraits traits_ = {.arch = nullptr};
  int all_sms_ = 0;
  int most_blocks_ = 0;
  std::vector<Kernel>* kernels_ = nullptr;
  std::string refusal_;

  u64 base_ = 0;
  i64 capacity_ = 0;
  i64 most_bytes_ = 0;
  Allocator<i64> allocator_;
  std::vector<std::unique_ptr<std::byte[]>> host_memory_;

  int step_count_ = 0;
  Allocator<int> kept_;
  Step steps_[max_steps];
  alignas(TensorMap) std::byte arguments_[16384];
};

}  // namespace samebits::runtime
