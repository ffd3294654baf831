// Arrays without memory: `samebits.ArraySpec`, and PyTorch's meta tensors. They count as aligned, and as on a GPU.
#include "binding/framework.h"

namespace samebits::python {
namespace {

const Imported spec_of("samebits._frameworks", "spec_of");
const Imported shape_only_like("samebits._frameworks", "shape_only_like");

class ShapeOnly final : public Framework {
 public:
  [[nodiscard]] Borrowed borrow(Name name, nb::handle array, Access /*access*/) const override {
    const nb::object spec = (*spec_of)(array);
    MutableTensorView view(nullptr, to_dtype(name, spec.attr("dtype")),
                           to_dims({name.argument, "shape"}, spec.attr("shape")), Device::cuda());
    view.strides = unless_none(to_dims, {name.argument, "strides"}, spec.attr("strides")).value_or(view.strides);
    return {view, nb::object()};
  }

  [[nodiscard]] nb::object empty(nb::handle like, Device /*device*/, const OutputSpec& spec) const override {
    return (*shape_only_like)(like, to_tuple(spec.shape), python_name(spec.dtype));
  }

  [[nodiscard]] std::optional<Stream> stream(nb::handle /*like*/, Device /*device*/) const override { return {}; }
};

}  // namespace

bool is_shape_only(nb::handle value) { return !(*spec_of)(value).is_none(); }

const Framework& shape_only_framework() {
  static const ShapeOnly framework;
  return framework;
}

}  // namespace samebits::python
