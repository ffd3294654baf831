// One operator call: borrows its arrays, allocates its results, and runs it where its first array lives.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <variant>

#include "framework.h"
#include "samebits/quantize.h"

namespace samebits::python {

struct Output {
  nb::object array;
  MutableTensorView view;
};

/// The arguments that describe a result which may be quantized. Any may be `None`.
struct OutArguments {
  nb::handle out;
  nb::handle out_dtype;
  nb::handle out_format;
  nb::handle quantize_scale;
};

/// Views stay valid while the call lives. Read an input before asking for an output.
class Call {
 public:
  TensorView input(Name name, nb::handle array) { return borrow(name, array, Access::read); }
  std::optional<TensorView> optional_input(Name name, nb::handle array);
  std::variant<float, TensorView> number_or_input(Name name, nb::handle value);
  /// A plain array or a `Quantized`.
  Operand operand(const char* name, nb::handle value);

  /// An array that the call updates in place, unless `written` is false.
  MutableTensorView updated(Name name, nb::handle array, bool written = true) {
    if (written) updated_.at(updates_++) = array;
    return borrow(name, array, written ? Access::write : Access::read);
  }

  Output allocate(const OutputSpec& spec);
  /// The caller's `out`, or else a new array of `spec`, with `out_dtype` in place of its type.
  Output output(nb::handle out, nb::handle out_dtype, const OutputSpec& spec);
  /// How the result is quantized, if `out_format` or a `Quantized` `out` asks for that. It reads an input.
  std::optional<QuantizeOptions> quantization(const OutArguments& wanted);
  /// `output` for a `Quantized`, with the view of its data. Sets `scales`, and `how.global_scale` if there is one.
  Output quantized_output(const OutArguments& wanted, const OutputSpec& data_spec, const OutputSpec& scale_spec,
                          QuantizeOptions& how, MutableTensorView& scales);
  /// Another array of the caller's that the call writes. Ask for it after `output`.
  MutableTensorView also_written(Name name, nb::handle array) {
    written_.back() = nb::borrow(array);
    return borrow(name, array, Access::write);
  }

  /// Calls `launch(execution)` without the GIL: it may compute on the CPU, compile, or wait for a full queue.
  template <class WorkspaceBytes, class Launch>
  void run(const WorkspaceBytes& workspace_bytes, const Launch& launch, int max_sms = 0) {
    Execution execution = {.max_sms = max_sms};
    if (device_.is_cuda()) {
      const std::optional<Stream> stream = framework_->stream(first_, device_);
      must_wait_ = !stream;
      execution.stream = stream.value_or(nullptr);
      execution.workspace = workspace(workspace_bytes());
    }
    try {
      const nb::gil_scoped_release unlocked;
      launch(execution);
      settle();
    } catch (const Error&) {
      settle();  // a call of several kernels may have launched some
      throw;
    } catch (const nb::python_error&) {
      mark_written();  // a signal handler has stopped it halfway
      throw;
    }
    mark_written();
  }

 private:
  MutableTensorView borrow(Name name, nb::handle array, Access access);
  Workspace workspace(std::size_t bytes);
  /// Waits for this call's kernels, if the framework has no stream that orders its later work after them.
  void settle() const;
  void mark_written() const;

  const Framework* framework_ = nullptr;
  nb::object first_;
  Device device_;
  bool must_wait_ = false;
  std::array<nb::object, 3> written_;  // `out`, or the parts of a `Quantized` one
  std::array<nb::handle, 2> updated_;
  std::size_t updates_ = 0;
  std::array<nb::object, 24> owners_;  // more than any operator has arrays
  std::size_t borrowed_ = 0;
};

}  // namespace samebits::python
