// samebits._core: the extension, and how the library's one exception becomes Python's.
#include "binding/module.h"

#include <unistd.h>

#include <exception>

#include "samebits/error.h"
#include "samebits/runtime.h"

namespace nb = nanobind;

namespace {

PyObject* exception_for(samebits::Error::Kind kind, PyObject* unsupported) {
  switch (kind) {
    case samebits::Error::Kind::value: return PyExc_ValueError;
    case samebits::Error::Kind::type: return PyExc_TypeError;
    case samebits::Error::Kind::unsupported: return unsupported;
    case samebits::Error::Kind::runtime: break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& thrown, void* unsupported) {
  try {
    std::rethrow_exception(thrown);
  } catch (const samebits::Error& error) {
    // A path or a compiler's log need not be UTF-8; this replaces what isn't.
    PyErr_Format(exception_for(error.kind(), static_cast<PyObject*>(unsupported)), "%s", error.what());
  }
}

/// Lets Ctrl-C stop a long call on the CPU. Python runs signal handlers on the main thread alone.
void run_signal_handlers() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

std::vector<std::function<void(nb::module_&)>>& samebits::python::Export::all() {
  static std::vector<std::function<void(nb::module_&)>> exports;
  return exports;
}

nb::object samebits::python::call_with_gradient(const char* name, const nb::tuple& arguments) {
  return nb::module_::import_("samebits.torch_ops.autograd").attr("record_call")(name, arguments);
}

NB_MODULE(_core, module) {
  PyObject* unsupported = PyErr_NewExceptionWithDoc(
      "samebits.UnsupportedError", "This machine or this version can't run the call.",
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_RuntimeError)).ptr(), nullptr);
  if (unsupported == nullptr) throw nb::python_error();
  module.attr("UnsupportedError") = nb::handle(unsupported);
  nb::register_exception_translator(translate, unsupported);
  samebits::set_interrupt_check(run_signal_handlers);

  nb::module_ operators = module.def_submodule("operators");
  for (const auto& define : samebits::python::Export::all()) define(operators);
  samebits::python::define_runtime(module);
}
