#include "binding/invocation.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "samebits/runtime.h"

namespace samebits::python {
namespace {

const Imported quantized_type("samebits.ops.quantize", "Quantized");

/// That of a GPU. For the CPU it is that of the machine's first supported GPU, or else Hopper.
std::string own_arch(Device device) {
  for (const GpuInfo& gpu : driver_info().gpus) {
    if (device.is_cuda() && gpu.index != device.index) continue;
    if (gpu.supported) return gpu.arch;
    if (device.is_cuda()) throw Error(Error::Kind::unsupported, gpu.error);
  }
  return std::string(default_arch);
}

}  // namespace

bool is_quantized(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>((*quantized_type).ptr())) != 0;
}

thread_local Inquiry* Inquiry::current = nullptr;

const Framework* Invocation::framework_of(handle value) const {
  if (inquiry_ != nullptr && is_shape_only(value)) return &shape_only_framework();
  const Framework* torch = torch_framework(value);
  return torch != nullptr ? torch : adapted_framework(value);
}

std::optional<TensorView> Invocation::optional_input(Name name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return input(name, array);
}

std::variant<float, TensorView> Invocation::number_or_input(Name name, nb::handle value) {
  if (torch_framework(value) == nullptr) {
    if (is_number(value)) return to_float(name, value);
    if (framework_of(value) == nullptr) wrong_type(name, value, "a number or an array");
  }
  return input(name, value);
}

void Invocation::optional_scale(std::variant<std::monostate, float, TensorView>& scale, Name name, handle value) {
  if (!value.is_none()) std::visit([&](const auto& given) { scale = given; }, number_or_input(name, value));
}

std::variant<std::int64_t, TensorView> Invocation::integer_or_input(Name name, handle value,
                                                                    std::int64_t (*read_number)(Name, handle)) {
  if (torch_framework(value) == nullptr) {
    if (is_number(value)) return read_number(name, value);
    if (framework_of(value) == nullptr) wrong_type(name, value, "an integer or an array");
  }
  return input(name, value);
}

SequenceOptions Invocation::sequences(handle offsets, handle slots, handle has_state, handle snapshots,
                                      handle snapshot_slots, handle update_state) {
  return {.offsets = optional_input("offsets", offsets),
          .slots = optional_input("slots", slots),
          .has_state = optional_input("has_state", has_state),
          .snapshots = snapshots.is_none() ? std::nullopt : std::optional(updated("snapshots", snapshots)),
          .snapshot_slots = optional_input("snapshot_slots", snapshot_slots),
          .update_state = to_flag("update_state", update_state)};
}

Operand Invocation::operand(const char* name, nb::handle value) {
  if (!is_quantized(value)) return input(name, value);
  static const nb::handle data = interned("data");
  static const nb::handle scale = interned("scale");
  static const nb::handle format = interned("format");
  static const nb::handle axis = interned("axis");
  static const nb::handle global_scale = interned("global_scale");
  return {input({name, "data"}, value.attr(data)), input({name, "scale"}, value.attr(scale)),
          to_format({name, "format"}, value.attr(format)), to_int({name, "axis"}, value.attr(axis)),
          optional_input({name, "global_scale"}, value.attr(global_scale))};
}

Output Invocation::allocate(const OutputSpec& spec) {
  nb::object array = (inquiry_ != nullptr ? &shape_only_framework() : framework_)->empty(first_, device_, spec);
  const MutableTensorView view = borrow("the result", array, Access::fill);
  return {std::move(array), view};
}

Output Invocation::output(nb::handle out, nb::handle out_dtype, const OutputSpec& spec) {
  const std::optional<DType> dtype = unless_none(to_dtype, "out_dtype", out_dtype);
  if (out.is_none()) return allocate({spec.shape, dtype.value_or(spec.dtype)});

  const MutableTensorView view = borrow("out", out, Access::write);
  if (dtype && *dtype != view.dtype) {
    fail(Error::Kind::type, "out is ", python_name(view.dtype), " and out_dtype is ", python_name(*dtype),
         "; they must agree");
  }
  written_[0] = nb::borrow(out);
  return {nb::borrow(out), view};
}

std::optional<QuantizeOptions> Invocation::quantization(const OutArguments& wanted) {
  std::optional<Format> format = unless_none(to_format, "out_format", wanted.out_format);
  int axis = -1;
  if (is_quantized(wanted.out)) {
    const Format own = to_format({"out", "format"}, wanted.out.attr("format"));
    if (format && *format != own) {
      fail(Error::Kind::value, "out has format ", own, " and out_format is ", *format, "; they must agree");
    }
    format = own;
    axis = to_int({"out", "axis"}, wanted.out.attr("axis"));
  } else if (format && !wanted.out.is_none()) {
    wrong_type("out", wanted.out, "a samebits.Quantized, since out_format is given");
  }
  const bool has_scale = !wanted.quantize_scale.is_none();
  if (!format) {
    if (has_scale) fail(Error::Kind::value, "quantize_scale is given without out_format; it needs a quantized result");
    return std::nullopt;
  }
  QuantizeOptions how = {.format = *format, .axis = axis};
  optional_scale(how.scale, "quantize_scale", wanted.quantize_scale);
  return how;
}

Output Invocation::quantized_output(const OutArguments& wanted, const OutputSpec& data_spec,
                                    const OutputSpec& scale_spec, QuantizeOptions& how, MutableTensorView& scales) {
  if (!wanted.out.is_none()) {
    const MutableTensorView data = output(wanted.out.attr("data"), wanted.out_dtype, data_spec).view;
    written_[1] = wanted.out.attr("scale");
    scales = borrow({"out", "scale"}, written_[1], Access::write);
    if (const nb::object global = wanted.out.attr("global_scale"); !global.is_none()) {
      written_[2] = global;
      how.global_scale = borrow({"out", "global_scale"}, global, Access::write);
    }
    return {nb::borrow(wanted.out), data};
  }
  const Output data = output(wanted.out, wanted.out_dtype, data_spec);
  const Output scale = allocate(scale_spec);
  scales = scale.view;
  if (how.format != Format::nvfp4) return {(*quantized_type)(data.array, scale.array, name_of(how.format)), data.view};
  const Output global = allocate({{}, DType::f32});
  how.global_scale = global.view;
  return {(*quantized_type)(data.array, scale.array, name_of(how.format), nb::arg("global_scale") = global.array),
          data.view};
}

MutableTensorView Invocation::borrow(Name name, nb::handle array, Access access) {
  const Framework* framework = framework_of(array);
  if (framework == nullptr) wrong_type(name, array, "an array");
  const bool shape_only = inquiry_ != nullptr && framework == &shape_only_framework();
  // Another framework's work would be on another stream.
  if (inquiry_ == nullptr && framework_ != nullptr && framework != framework_) {
    wrong_type(name, array, concat("from the same framework as the first operand, a ", nb::inst_name(first_).c_str()));
  }
  if (framework_ == nullptr) framework->check_not_recording();
  Borrowed borrowed = framework->borrow(name, array, access);
  if (framework_ == nullptr) {
    framework_ = framework;
    first_ = nb::borrow(array);
    device_ = borrowed.view.device;
  }
  if (shape_only) borrowed.view.device = device_;
  owners_.at(borrowed_++) = std::move(borrowed.owner);
  return borrowed.view;
}

Workspace Invocation::given_workspace(handle array) {
  if (array.is_none()) return {};
  const MutableTensorView view = borrow("workspace", array, Access::write);
  if (view.device != device_) {
    fail(Error::Kind::value, "workspace is on ", view.device, "; it must be on ", device_, " with the other tensors");
  }
  if (view.elements() > 1 && view.strides != contiguous_strides(view.shape)) {
    fail(Error::Kind::value, "workspace has shape ", view.shape, " and strides ", view.strides, "; it must be dense");
  }
  return {view.data, static_cast<std::size_t>(view.elements() * size_of(view.dtype))};
}

void Invocation::answer(const Call& call) const {
  const bool imagined = framework_ == &shape_only_framework();
  std::string arch = inquiry_->arch;
  if (arch.empty() && (imagined || inquiry_->lists)) arch = own_arch(imagined ? Device::cpu() : device_);
  if (!inquiry_->lists) {
    if (const std::string reason = call.refusal(arch); !reason.empty()) throw Error(Error::Kind::unsupported, reason);
    return;
  }
  for (Kernel& kernel : call.kernels(arch)) {
    std::vector<Kernel>& all = inquiry_->kernels;
    if (std::ranges::find(all, kernel) == all.end()) all.push_back(std::move(kernel));
  }
  inquiry_->workspace_bytes = std::max(inquiry_->workspace_bytes, call.workspace_bytes());
}

void Invocation::run(const Call& call, handle tuning, handle workspace) {
  Execution execution = {.workspace = given_workspace(workspace), .max_sms = tuned(tuning, "max_sms")};
  if (inquiry_ != nullptr) return answer(call);
  if (device_.is_cuda()) {
    const std::optional<Stream> stream = framework_->stream(first_, device_);
    must_wait_ = !stream;
    execution.stream = stream.value_or(nullptr);
  }
  // It is freed while the kernels may still run. PyTorch and CuPy hand it out again only to later work on this stream.
  const auto from_framework = [this](std::size_t bytes) {
    const nb::gil_scoped_acquire locked;
    return allocate({{static_cast<std::int64_t>((bytes + 3) / 4)}, DType::i32}).view.data;
  };
  try {
    const nb::gil_scoped_release unlocked;
    call.run(execution, workspace.is_none() ? Call::Allocate(from_framework) : nullptr);
    settle();
  } catch (const Error&) {
    settle();  // a launch may have failed after others
    throw;
  } catch (const nb::python_error&) {
    if (!device_.is_cuda()) mark_written();  // a signal handler has stopped it halfway
    throw;
  }
  mark_written();
}

void Invocation::mark_written() const {
  for (const nb::object& array : written_) {
    if (array.is_valid()) framework_->mark_written(array);
  }
  for (std::size_t i = 0; i < updates_; ++i) framework_->mark_written(updated_[i]);
}

void Invocation::settle() const {
  if (must_wait_) synchronize(device_);
}

}  // namespace samebits::python
