#pragma once

#include "ops/backend.h"
#include "ops/gdn/common/backward.h"
#include "samebits/gdn.h"

namespace samebits::ops::gdn {

enum class Form : u8 { decode, prefill, backward };

struct Arguments {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView g;
  TensorView beta;
  MutableTensorView state;
  MutableTensorView out;  // or its gradient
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
Backward describe(const Arguments& a, const GdnGradients& gradients);

void run_cpu(const Problem& problem);
void run_cpu(const Backward& problem);

// clang-format off
namespace gpu { extern const Backend<Problem> decode; }
namespace sm80 { extern const Backend<Problem> prefill; }
namespace sm80::backward { extern const Backend<Backward> backend; }
namespace sm90 { extern const Backend<Problem> prefill; }
namespace sm90::backward { extern const Backend<Backward> backend; }
// clang-format on

}  // namespace samebits::ops::gdn
