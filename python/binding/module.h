#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <functional>
#include <vector>

namespace samebits::python {

void define_runtime(nanobind::module_& module);

/// Defines a function of positional Python objects, any of which may be `None`. It checks them itself.
template <class Result, class... Handles>
void define(nanobind::module_& module, const char* name, Result (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nanobind::arg().none())...);
}

/// Thrown on meeting an array whose gradient autograd wants, before anything has been written.
struct NeedsGradient : std::exception {};

/// Makes the call again through samebits/torch_ops/autograd.py, which records it.
nanobind::object call_with_gradient(const char* name, const nanobind::tuple& arguments);

/// A constant of this type, in an operator's binding.cpp, puts a function in `_core.operators`. The function takes the
/// arguments of the Python function of that name, in their order.
class Export {
 public:
  template <class... Handles>
  Export(const char* name, nanobind::object (*function)(Handles...)) {
    const auto call = [=](Handles... arguments) {
      try {
        return function(arguments...);
      } catch (const NeedsGradient&) {
        return call_with_gradient(name, nanobind::make_tuple(arguments...));
      }
    };
    all().emplace_back([=](nanobind::module_& module) {
      module.def(name, call, (static_cast<void>(sizeof(Handles)), nanobind::arg().none())...);
    });
  }

  static std::vector<std::function<void(nanobind::module_&)>>& all();
};

}  // namespace samebits::python
