#include "binding/framework.h"

#include <cstddef>

namespace samebits::python {
namespace {

DType dtype_of(Name name, nb::handle array, const dlpack::Tensor& tensor) {
  for (const ElementType& type : element_types) {
    if (tensor.code == type.code && tensor.lanes == type.lanes && tensor.bits * type.lanes == 8 * size_of(type.dtype))
      return type.dtype;
  }
  unsupported_dtype(name, nb::getattr(array, "dtype", nb::str("of another type")));
}

Device device_of(Name name, const dlpack::Tensor& tensor) {
  switch (tensor.device_type) {
    case dlpack::device::cpu:
    case dlpack::device::cuda_host: return Device::cpu();
    case dlpack::device::cuda:
    case dlpack::device::cuda_managed: return Device::cuda(tensor.device_index);
    default:
      fail(Error::Kind::value, name, " is on a device of DLPack type ", tensor.device_type,
           "; it must be on the CPU or a CUDA GPU");
  }
}

}  // namespace

MutableTensorView to_view(Name name, nb::handle array, const dlpack::Tensor& tensor, std::optional<DType> dtype) {
  if (tensor.rank > Dims::max_rank) {
    fail(Error::Kind::value, name, " has ", tensor.rank, " dimensions; it may have at most ", Dims::max_rank);
  }
  MutableTensorView view;
  view.device = device_of(name, tensor);
  view.dtype = dtype ? *dtype : dtype_of(name, array, tensor);
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    view.shape.push_back(tensor.shape[axis]);
    if (tensor.strides != nullptr) view.strides.push_back(tensor.strides[axis]);
  }
  if (tensor.strides == nullptr) view.strides = contiguous_strides(view.shape);
  return view;
}

void unreadable(Name name, const nb::python_error& reason) {
  const nb::str message(reason.value());
  const std::string_view text = message.c_str();
  // PyTorch appends a C++ stack trace.
  fail(Error::Kind::value, name, " can't be read as strided memory: ", text.substr(0, text.find('\n')));
}

}  // namespace samebits::python
