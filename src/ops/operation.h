// What an operator implements, so that `Call` can run it, size its workspace and list its kernels.
#pragma once

#include "common/checks.h"
#include "runtime/plan.h"
#include "samebits/call.h"

namespace samebits::ops {

using runtime::Architecture;
using runtime::Plan;

/// A subclass copies a call's arguments, and checks their devices, types, shapes and strides. It looks at no pointer.
class Operation {
 public:
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;

  [[nodiscard]] Device device() const { return device_; }
  virtual void list_memory(check::Footprint& memory) const = 0;
  /// Adds the call's launches to a plan for a GPU. Under a plan for the CPU, it computes the result.
  virtual void plan(Plan& plan) const = 0;

 protected:
  explicit Operation(Device device) : device_(device) {}
  ~Operation() = default;

 private:
  Device device_;
};

/// `name` is the public function's, as a literal. It finds the operator's trial in src/self_test/trials.cpp.
template <class Subclass, class... Arguments>
Call make_call(std::string_view name, const Arguments&... arguments) {
  return Call(name, std::in_place_type<Subclass>, arguments...);
}

}  // namespace samebits::ops
