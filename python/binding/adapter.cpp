// Every other framework, through `__dlpack__` and an adapter from samebits/_frameworks.py.
#include <cstdint>
#include <unordered_map>

#include "binding/framework.h"

namespace samebits::python {
namespace {

const Imported adapter_for("samebits._frameworks", "adapter_for");

class Adapted final : public Framework {
 public:
  explicit Adapted(nb::handle adapter) : adapter_(adapter) {}

  // The capsule is never marked as consumed, so dropping it releases the export.
  [[nodiscard]] Borrowed borrow(Name name, nb::handle array, Access access) const override {
    if (access == Access::write && !adapter_.attr("mutable").is(Py_True)) {
      wrong_type(name, array, "writable, and this framework's arrays are immutable");
    }
    const nb::object exported = export_array(name, array);
    const nb::object capsule = exported[0];
    const std::optional<DType> dtype = unless_none(to_dtype, name, exported[1]);
    MutableTensorView view = to_view(name, array, tensor_in(name, capsule, access), dtype);
    if (const nb::object strides = exported[2]; !strides.is_none()) {
      view.strides = {};
      for (const nb::handle stride : strides) view.strides.push_back(nb::cast<std::int64_t>(stride));
    }
    return {view, capsule};
  }

  [[nodiscard]] nb::object empty(nb::handle like, Device /*device*/, const OutputSpec& spec) const override {
    return adapter_.attr("empty")(like, to_tuple(spec.shape), python_name(spec.dtype));
  }

  [[nodiscard]] std::optional<Stream> stream(nb::handle like, Device /*device*/) const override {
    const nb::object address = adapter_.attr("stream")(like);
    if (address.is_none()) return std::nullopt;
    return static_cast<Stream>(PyLong_AsVoidPtr(address.ptr()));
  }

 private:
  [[nodiscard]] nb::object export_array(Name name, nb::handle array) const {
    try {
      return adapter_.attr("export")(array);
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_BufferError)) unreadable(name, error);
      throw;
    }
  }

  static const dlpack::Tensor& tensor_in(Name name, nb::handle capsule, Access access) {
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
      return *static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    }
    const auto* versioned =
        static_cast<const dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (versioned == nullptr) unreadable(name, nb::python_error());
    if (versioned->version.major != dlpack::major_version) {
      fail(Error::Kind::value, name, " has DLPack version ", versioned->version.major, "; it must have version 1");
    }
    if (access != Access::read && (versioned->flags & dlpack::read_only_flag) != 0) {
      fail(Error::Kind::value, name, " is read-only; it must be writable");
    }
    return versioned->tensor;
  }

  nb::handle adapter_;
};

}  // namespace

const Framework* adapted_framework(nb::handle value) {
  static std::unordered_map<PyObject*, Adapted> frameworks;
  nb::object adapter = (*adapter_for)(value);
  if (adapter.is_none()) return nullptr;
  const auto [entry, is_new] = frameworks.try_emplace(adapter.ptr(), adapter);
  if (is_new) adapter.release();
  return &entry->second;
}

}  // namespace samebits::python
