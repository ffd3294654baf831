// One operator call: borrows its arrays, allocates its results, and runs it where its first array lives.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "binding/framework.h"
#include "binding/module.h"
#include "samebits/quantize.h"
#include "samebits/sequences.h"

namespace samebits::python {

using nb::handle;

/// While a thread has one of these, its calls are checked and planned, and neither allocate nor run.
struct Inquiry {
  std::string arch;  // by default that of the arrays' device
  bool lists = false;
  std::vector<Kernel> kernels = {};
  std::size_t workspace_bytes = 0;

  static thread_local Inquiry* current;
};

/// Whether it is a `samebits.Quantized`.
bool is_quantized(handle value);

struct Output {
  nb::object array;
  MutableTensorView view;
};

/// The arguments that describe a result which may be quantized. Any may be `None`.
struct OutArguments {
  handle out;
  handle out_dtype;
  handle out_format;
  handle quantize_scale;
};

/// Views stay valid while the call lives. Read an input before asking for an output.
class Invocation {
 public:
  TensorView input(Name name, handle array) { return borrow(name, array, Access::read); }
  std::optional<TensorView> optional_input(Name name, handle array);
  std::variant<float, TensorView> number_or_input(Name name, handle value);
  /// Leaves `scale` as it is for `None`.
  void optional_scale(std::variant<std::monostate, float, TensorView>& scale, Name name, handle value);
  std::variant<std::int64_t, TensorView> integer_or_input(Name name, handle value,
                                                          std::int64_t (*read_number)(Name, handle) = to_int64);
  /// The options that the recurrent operators share.
  SequenceOptions sequences(handle offsets, handle slots, handle has_state, handle snapshots, handle snapshot_slots,
                            handle update_state);
  MutableTensorView state(handle array, const SequenceOptions& sequences) {
    return updated("state", array, sequences.update_state || sequences.snapshot_slots);
  }
  /// A plain array or a `Quantized`.
  Operand operand(const char* name, handle value);

  /// An array that the call updates in place, unless `written` is false.
  MutableTensorView updated(Name name, handle array, bool written = true) {
    if (written) updated_.at(updates_++) = nb::borrow(array);
    return borrow(name, array, written ? Access::write : Access::read);
  }

  Output allocate(const OutputSpec& spec);
  /// The caller's `out`, or else a new array of `spec`, with `out_dtype` in place of its type.
  Output output(handle out, handle out_dtype, const OutputSpec& spec);
  /// How the result is quantized, if `out_format` or a `Quantized` `out` asks for that. It reads an input.
  std::optional<QuantizeOptions> quantization(const OutArguments& wanted);
  /// `output` for a `Quantized`, with the view of its data. Sets `scales`, and `how.global_scale` if there is one.
  Output quantized_output(const OutArguments& wanted, const OutputSpec& data_spec, const OutputSpec& scale_spec,
                          QuantizeOptions& how, MutableTensorView& scales);
  /// Another array of the caller's that the call writes. Ask for it after `output`.
  MutableTensorView also_written(Name name, handle array) {
    written_.back() = nb::borrow(array);
    return borrow(name, array, Access::write);
  }

  /// Runs without the GIL: it may compute on the CPU, compile, or wait for a full queue. Without the caller's
  /// `workspace`, the framework allocates one.
  void run(const Call& call, handle tuning, handle workspace = nb::none());

 private:
  [[nodiscard]] const Framework* framework_of(handle value) const;
  MutableTensorView borrow(Name name, handle array, Access access);
  Workspace given_workspace(handle array);
  void answer(const Call& call) const;
  /// Waits for this call's kernels, if the framework has no stream that orders its later work after them.
  void settle() const;
  void mark_written() const;

  Inquiry* inquiry_ = Inquiry::current;
  const Framework* framework_ = nullptr;
  nb::object first_;
  Device device_;
  bool must_wait_ = false;
  std::array<nb::object, 3> written_;  // `out`, or the parts of a `Quantized` one
  std::array<nb::object, 2> updated_;
  std::size_t updates_ = 0;
  std::array<nb::object, 24> owners_;  // more than any operator has arrays
  std::size_t borrowed_ = 0;
};

}  // namespace samebits::python
