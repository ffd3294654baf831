#pragma once

#include "ops/backend.h"
#include "ops/gdn/spec.h"
#include "samebits/gdn.h"

namespace samebits::ops::gdn {

enum class Form : u8 { decode, prefill };

struct Arguments {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView g;
  TensorView beta;
  MutableTensorView state;
  MutableTensorView out;
  GdnOptions options;
};

/// A checked call.
struct Problem {
  Operands operands;
  Form form;
  GdnTuning tuning;

  [[nodiscard]] bool empty() const { return operands.out.shape[0] == 0 || operands.out.shape[1] == 0; }
};

/// Checks devices, types, shapes and strides, and looks at no pointer.
Problem describe(const Arguments& a, Form form);

void run_cpu(const Problem& problem);

// clang-format off
namespace gpu { extern const Backend<Problem> decode; }
namespace sm90 { extern const Backend<Problem> prefill; }
// clang-format on

}  // namespace samebits::ops::gdn
