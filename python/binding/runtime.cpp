// Queries and compiles, as plain tuples. samebits/runtime.py names their fields.
#include "samebits/runtime.h"

#include <string>
#include <utility>
#include <vector>

#include "binding/invocation.h"
#include "samebits/self_test.h"

namespace samebits::python {
namespace {

/// Decodes as Python decodes a path, since some of these strings are paths or quote one.
nb::object to_str(std::string_view text) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(text.data(), static_cast<Py_ssize_t>(text.size())));
}

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

nb::list to_list(const std::vector<Kernel>& kernels) {
  nb::list list;
  for (const Kernel& kernel : kernels) {
    list.append(nb::make_tuple(to_str(kernel.name), to_str(kernel.header), to_str(kernel.expression)));
  }
  return list;
}

nb::tuple describe_driver() {
  const DriverInfo driver = without_gil(driver_info);
  nb::list gpus;
  for (const GpuInfo& gpu : driver.gpus) {
    gpus.append(nb::make_tuple(gpu.index, to_str(gpu.name), gpu.major, gpu.minor, gpu.sms, gpu.memory_bytes,
                               gpu.supported, to_str(gpu.arch), to_str(gpu.code), to_str(gpu.error)));
  }
  return nb::make_tuple(to_str(driver.version), gpus, to_str(driver.error));
}

nb::list list_architectures() {
  nb::list list;
  for (const ArchitectureInfo& arch : architectures())
    list.append(nb::make_tuple(to_str(arch.name), arch.major, arch.minor, arch.tested, arch.portable));
  return list;
}

nb::tuple describe_nvrtc() {
  const NvrtcInfo nvrtc = without_gil(nvrtc_info);
  return nb::make_tuple(to_str(nvrtc.version), to_str(nvrtc.path), to_str(nvrtc.error));
}

nb::tuple describe_cpu() {
  const CpuInfo cpu = cpu_info();
  return nb::make_tuple(cpu.threads, to_str(cpu.instruction_set));
}

void hint_nvrtc(handle folder) {
  const auto path = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(folder.ptr()));
  if (!path.is_valid()) throw nb::python_error();
  set_nvrtc_hint({path.c_str(), path.size()});
}

nb::tuple compile_kernel(handle name, handle header, handle expression, handle arch) {
  const Kernel kernel = {.name = std::string(to_text({"kernel", "name"}, name)),
                         .header = std::string(to_text({"kernel", "header"}, header)),
                         .expression = std::string(to_text({"kernel", "expression"}, expression))};
  const std::string_view target = to_text("arch", arch);
  const CompiledKernel compiled = without_gil([&] { return compile(kernel, target); });
  return nb::make_tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), to_str(compiled.log), compiled.cached);
}

nb::list list_representatives(handle arch) { return to_list(representative_kernels(to_text("arch", arch))); }

nb::list list_self_tested() {
  nb::list list;
  for (const std::string_view name : self_test_operators()) list.append(to_str(name));
  return list;
}

void run_self_test(handle name, handle gpu) {
  const std::string_view text = to_text("operator", name);
  const int index = to_int("gpu", gpu);
  without_gil([&] { self_test(text, index); });
}

/// Calls `function` with no arguments under an `Inquiry`. Returns the kernels and the workspace's size, if it `lists`.
nb::tuple inquire(handle function, handle arch, handle lists) {
  Inquiry inquiry = {std::string(unless_none(to_text, "arch", arch).value_or("")), to_flag("lists", lists)};
  struct Scope {
    Inquiry* outer;
    ~Scope() { Inquiry::current = outer; }
  } const scope = {std::exchange(Inquiry::current, &inquiry)};
  function();
  return nb::make_tuple(to_list(inquiry.kernels), inquiry.workspace_bytes);
}

}  // namespace

void define_runtime(nb::module_& module) {
  module.attr("version") = to_str(version());
  module.attr("numerics_version") = numerics_version;
  module.def("cache_folder", [] { return to_str(cache_folder()); });
  define(module, "driver_info", describe_driver);
  define(module, "architectures", list_architectures);
  define(module, "nvrtc_info", describe_nvrtc);
  define(module, "cpu_info", describe_cpu);
  define(module, "set_nvrtc_hint", hint_nvrtc);
  define(module, "compile", compile_kernel);
  define(module, "compile_count", compile_count);
  define(module, "representative_kernels", list_representatives);
  define(module, "self_test_operators", list_self_tested);
  define(module, "self_test", run_self_test);
  define(module, "inquire", inquire);
}

}  // namespace samebits::python
