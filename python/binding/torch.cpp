// PyTorch, through DLPack's C exchange API. No PyTorch header is needed, so one build serves every version.
#include <array>
#include <cstdint>
#include <initializer_list>

#include "binding/framework.h"
#include "binding/module.h"

namespace samebits::python {
namespace {

const Imported tensor_type("torch", "Tensor");
const Imported empty_strided("torch", "empty_strided");
const Imported is_grad_enabled("torch", "is_grad_enabled");
const Imported forward_ad("torch.autograd", "forward_ad");
const Imported proxy_mode("torch.fx.experimental.proxy_tensor", "get_proxy_mode");
const Imported increment_version("torch.autograd.graph", "increment_version");

/// What `owner` has under a chain of private names, or null where this version of PyTorch lacks it.
nb::handle private_function(nb::handle owner, std::initializer_list<const char*> names) {
  nb::object found = nb::borrow(owner);
  for (const char* name : names) found = nb::getattr(found, name, nb::none());
  return found.is_none() ? nb::handle() : found.release();
}

class Torch final : public Framework {
 public:
  explicit Torch(nb::handle module) {
    const nb::object capsule = nb::getattr(*tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
      api_ = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    }
    if (api_ == nullptr || api_->version.major != dlpack::major_version || api_->view == nullptr) {
      fail(Error::Kind::unsupported, "PyTorch ", nb::str(module.attr("__version__")).c_str(),
           " lacks version 1 of DLPack's C exchange API; use PyTorch 2.11 or newer");
    }
    for (const ElementType& type : element_types) {
      dtypes_[static_cast<int>(type.dtype)] = nb::getattr(module, type.name).release();
    }
    empty_on_cpu_ = private_function(module, {"_C", "_dynamo", "guards", "_empty_strided_cpu"});
    empty_on_gpu_ = private_function(module, {"_C", "_dynamo", "guards", "_empty_strided_cuda"});
    current_gpu_ = private_function(module, {"_C", "_cuda_getDevice"});
    increment_versions_ = private_function(module, {"_C", "_increment_version"});
    dispatch_modes_ = private_function(module, {"_C", "_len_torch_dispatch_stack"});
    is_tracing_ = private_function(module, {"_C", "_is_tracing"});
    if (!is_tracing_.is_valid()) is_tracing_ = private_function(module, {"jit", "is_tracing"});
  }

  [[nodiscard]] Borrowed borrow(Name name, nb::handle array, Access access) const override {
    if (access != Access::fill) check_flags(name, array);
    dlpack::Tensor tensor{};
    if (api_->view(array.ptr(), &tensor) != 0) unreadable(name, nb::python_error());
    const MutableTensorView view = to_view(name, array, tensor);
    check_storage(name, array, view);
    return {view, nb::borrow(array)};
  }

  // The exchange API has an allocator too, but its tensors wrap foreign memory: `record_stream` ignores them, they
  // can't be resized, and running out raises another exception.
  [[nodiscard]] nb::object empty(nb::handle like, Device device, const OutputSpec& spec) const override {
    const nb::tuple shape = to_tuple(spec.shape);
    const nb::tuple strides = to_tuple(contiguous_strides(spec.shape));
    const nb::handle dtype = dtypes_[static_cast<int>(spec.dtype)];
    if (const nb::handle direct = direct_allocator(device); direct.is_valid()) return direct(shape, strides, dtype);
    return (*empty_strided)(shape, strides, nb::arg("dtype") = dtype, nb::arg("device") = like.attr(device_));
  }

  [[nodiscard]] std::optional<Stream> stream(nb::handle /*like*/, Device device) const override {
    void* stream = nullptr;
    if (api_->current_stream(dlpack::device::cuda, device.index, &stream) != 0) throw nb::python_error();
    return static_cast<Stream>(stream);
  }

  void check_not_recording() const override {
    const bool may_have_mode = !dispatch_modes_.is_valid() || nb::cast<int>(dispatch_modes_()) > 0;
    const bool is_traced = is_tracing_.is_valid() && is_tracing_().is(Py_True);  // PyTorch is dropping this tracer
    if (is_traced || (may_have_mode && !(*proxy_mode)().is_none())) {
      fail(Error::Kind::value,
           "torch.jit.trace, make_fx and a non-strict torch.export can't record this call; use torch.compile, "
           "torch.export with strict=True, or the operators of torch.ops.samebits");
    }
  }

  // Autograd then refuses a backward pass that saved the old contents.
  void mark_written(nb::handle array) const override {
    (increment_versions_.is_valid() ? increment_versions_ : *increment_version)(nb::make_tuple(array));
  }

 private:
  /// The `empty_strided` that compiled graphs call, or null. It gives the same tensor without the argument parser and
  /// the dispatcher, which take most of the time, but on no GPU other than the current one.
  [[nodiscard]] nb::handle direct_allocator(Device device) const {
    if (!device.is_cuda()) return empty_on_cpu_;
    return current_gpu_.is_valid() && nb::cast<int>(current_gpu_()) == device.index ? empty_on_gpu_ : nb::handle();
  }

  /// The exchange API hands out memory whatever these flags say.
  void check_flags(Name name, nb::handle array) const {
    if (nb::getattr(array, requires_grad_).is(Py_True) && (*is_grad_enabled)().is(Py_True)) throw NeedsGradient();
    if (has_tangent(array)) {
      fail(Error::Kind::value, name,
           " has a forward-mode tangent, and samebits has only backward passes; use detach()");
    }
    if (is_neg_(array).is(Py_True)) {
      fail(Error::Kind::value, name, " is negated lazily, so its memory has the other sign; use resolve_neg()");
    }
  }

  /// Tangents exist only inside a dual level. Its number is private, and only spares the slow question.
  [[nodiscard]] bool has_tangent(nb::handle array) const {
    if (nb::getattr(*forward_ad, dual_level_, nb::none()).is(no_level_)) return false;
    return !(*forward_ad).attr("unpack_dual")(array).attr("tangent").is_none();
  }

  /// A fake or freed tensor has its offset for an address. Only low addresses are worth the question.
  static void check_storage(Name name, nb::handle array, const MutableTensorView& view) {
    constexpr std::int64_t low = std::int64_t{1} << 40;
    const auto address = reinterpret_cast<std::int64_t>(view.data);
    if (address >= low || view.elements() == 0) return;
    if (address == nb::cast<std::int64_t>(array.attr("storage_offset")()) * size_of(view.dtype)) {
      fail(Error::Kind::value, name, " has no memory of its own; it must be a plain tensor whose storage is allocated");
    }
  }

  const dlpack::ExchangeApi* api_ = nullptr;
  std::array<nb::handle, element_types.size()> dtypes_;
  nb::handle empty_on_cpu_;  // these five are private to PyTorch, so each may be null
  nb::handle empty_on_gpu_;
  nb::handle current_gpu_;
  nb::handle increment_versions_;
  nb::handle dispatch_modes_;
  nb::handle is_tracing_;
  nb::handle dual_level_ = interned("_current_level");
  nb::handle no_level_ = nb::int_(-1).release();
  nb::handle device_ = interned("device");
  nb::handle is_neg_ = nb::getattr(*tensor_type, "is_neg").release();
  nb::handle requires_grad_ = interned("requires_grad");
};

}  // namespace

const Framework* torch_framework(nb::handle value) {
  static const Torch* torch = nullptr;
  const auto is_tensor = [&] {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>((*tensor_type).ptr()));
  };
  if (torch != nullptr) return is_tensor() ? torch : nullptr;

  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module.is_valid() || !nb::hasattr(module, "Tensor") || !is_tensor()) return nullptr;
  torch = new Torch(module);
  return torch;
}

}  // namespace samebits::python
