// The Python binding of `scan`.
#include "binding/invocation.h"
#include "samebits/scan.h"

namespace samebits::python {
namespace {

ScanOp to_scan_op(handle value) {
  const auto choice = [](ScanOp op) { return std::pair<std::string_view, ScanOp>(name_of(op), op); };
  using enum ScanOp;
  return to_choice<ScanOp>("op", value, {choice(sum), choice(prod), choice(min), choice(max), choice(logsumexp)});
}

nb::object run_scan(handle x_array, handle op, handle axis, handle exclusive, handle reverse, handle init,
                    handle offsets, handle keys, handle out_dtype, handle out_array, handle tuning, handle workspace) {
  Invocation call;
  const TensorView x = call.input("x", x_array);
  ScanOptions options = {
      .op = to_scan_op(op),
      .axis = to_int("axis", axis),
      .exclusive = to_flag("exclusive", exclusive),
      .reverse = to_flag("reverse", reverse),
      .offsets = call.optional_input("offsets", offsets),
      .keys = call.optional_input("keys", keys),
  };
  if (!init.is_none()) {
    const auto given = call.number_or_input("init", init);
    if (const auto* array = std::get_if<TensorView>(&given)) {
      options.init = *array;
    } else if (PyIndex_Check(init.ptr()) != 0) {
      options.init = to_int64("init", init);
    } else {
      options.init = nb::cast<double>(init);
    }
  }
  const Output out = call.output(out_array, out_dtype, scan_output(x, options));
  call.run(scan_call(x, out.view, options), tuning, workspace);
  return out.array;
}

const Export exports[] = {{"scan", run_scan}};

}  // namespace
}  // namespace samebits::python
