#pragma once

#include <nanobind/nanobind.h>

#include <utility>

namespace samebits::python {

void define_operators(nanobind::module_& module);
void define_rows(nanobind::module_& module);
void define_recurrent(nanobind::module_& module);
void define_runtime(nanobind::module_& module);

/// Defines a function of positional Python objects, any of which may be `None`. It checks them itself.
template <class Result, class... Handles>
void define(nanobind::module_& module, const char* name, Result (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nanobind::arg().none())...);
}

}  // namespace samebits::python
