// What a call needs from the library that owns its arrays.
#pragma once

#include <cstdint>
#include <optional>

#include "binding/arguments.h"
#include "samebits/execution.h"

namespace samebits::python {

enum class Access : std::uint8_t {
  read,   // the caller's input
  write,  // the caller's `out`
  fill,   // an array that this call has just allocated
};

/// An array's memory, which stays valid while `owner` lives.
struct Borrowed {
  MutableTensorView view;
  nb::object owner;
};

class Framework {
 public:
  virtual ~Framework() = default;

  /// Refuses an array that doesn't allow this access, or whose memory doesn't hold its values.
  [[nodiscard]] virtual Borrowed borrow(Name name, nb::handle array, Access access) const = 0;

  /// A new dense array on `device`, where `like` lives.
  [[nodiscard]] virtual nb::object empty(nb::handle like, Device device, const OutputSpec& spec) const = 0;

  /// The current stream on `device`, where `like` lives. Without one, a call must wait for its own kernels.
  [[nodiscard]] virtual std::optional<Stream> stream(nb::handle like, Device device) const = 0;

  /// Refuses a call under a tracer, which would not see it and would record its result as a constant.
  virtual void check_not_recording() const {}

  /// Reports that the caller's array has changed.
  virtual void mark_written(nb::handle /*array*/) const {}
};

/// These return one object for each framework, which lives as long as the process, or null for any other value.
const Framework* torch_framework(nb::handle value);
const Framework* adapted_framework(nb::handle value);

/// For arrays that have a shape and no memory, which only an `Inquiry` takes.
bool is_shape_only(nb::handle value);
const Framework& shape_only_framework();

/// A view of what DLPack describes. `dtype` replaces the description's element type.
MutableTensorView to_view(Name name, nb::handle array, const dlpack::Tensor& tensor,
                          std::optional<DType> dtype = std::nullopt);

/// Turns a framework's refusal to export an array into an error that names the argument.
[[noreturn]] void unreadable(Name name, const nb::python_error& reason);

}  // namespace samebits::python
