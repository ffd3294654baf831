#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

namespace samebits::python {

void define_runtime(nanobind::module_& module);

/// Defines a function of positional Python objects, any of which may be `None`. It checks them itself.
template <class Result, class... Handles>
void define(nanobind::module_& module, const char* name, Result (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nanobind::arg().none())...);
}

/// A constant of this type, in an operator's binding.cpp, puts a function in `_core.operators`. The function takes the
/// arguments of the Python function of that name, in their order.
class Export {
 public:
  template <class... Handles>
  Export(const char* name, nanobind::object (*function)(Handles...)) {
    all().emplace_back([=](nanobind::module_& module) { define(module, name, function); });
  }

  static std::vector<std::function<void(nanobind::module_&)>>& all();
};

}  // namespace samebits::python
