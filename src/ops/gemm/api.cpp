// The public functions: check everything, then hand the problem to a back end.
#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <variant>

#include "common/checks.h"
#include "ops/gemm/checked_call.h"

namespace samebits {

using ops::gemm::Call;
using ops::gemm::CheckedCall;
using ops::gemm::Groundwork;
using ops::gemm::Problem;

namespace {

bool is_empty(const Problem& problem) { return problem.batch() == 0 || problem.m() == 0 || problem.n() == 0; }

std::size_t product_workspace_bytes(const Problem& problem, const GemmTuning& tuning) {
  return problem.device.is_cuda() && !is_empty(problem) ? gpu_workspace_bytes(problem, tuning) : 0;
}

void run_product(const Problem& problem, const GemmTuning& tuning, const Execution& execution, Groundwork groundwork) {
  if (is_empty(problem)) return;
  problem.device.is_cuda() ? run_gpu(problem, tuning, execution, groundwork) : run_cpu(problem);
}

/// Whether the GPU's kernel can write a quantized output itself.
bool fuses(const Call& call, const QuantizeOptions& how) {
  const bool has_tensor_scale = how.format == Format::fp8_tensor || how.format == Format::nvfp4;
  const bool measured = has_tensor_scale && std::holds_alternative<std::monostate>(how.scale);
  const bool decoded = ops::gemm::is_decoded(call.a.data.dtype, call.a.format, call.b.data.dtype, call.b.format);
  return !measured && ops::gemm::epilogue_quantizes(how.format, decoded);
}

/// A quantized output in two steps: the product to FP32, and then `quantize`. On a GPU the workspace holds that result,
/// and then what each step needs.
class TwoSteps {
 public:
  /// Whether a call takes this route. An empty output does, because its scale must still be written.
  static bool serve(const Call& call) {
    const std::optional<QuantizeOptions>& how = call.options.quantize;
    return how && (!call.out.device.is_cuda() || !fuses(call, *how) || call.out.elements() == 0);
  }

  TwoSteps(const Call& call, const Dims& shape)
      : call_(call), how_(call.options.quantize.value_or(QuantizeOptions())), shape_(shape), padded_(shape) {
    padded_[-1] = round_up<i64>(shape[-1], 4);  // so that rows are aligned to 16 bytes
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    return call_.out.device.is_cuda() ? result_bytes() + product_bytes() + quantize_bytes() : 0;
  }

  [[nodiscard]] std::vector<Kernel> kernels(const runtime::Architecture& arch) const {
    std::vector<Kernel> all = gpu_kernels(product(nullptr), call_.options.tuning, arch);
    std::ranges::copy(quantize_kernels(result(nullptr), call_.out, how_), std::back_inserter(all));
    return all;
  }

  void run(const Execution& execution, Groundwork groundwork) const {
    if (!call_.out.device.is_cuda()) {
      const auto memory = std::make_unique_for_overwrite<float[]>(result_bytes() / sizeof(float));
      run(memory.get(), execution, execution, groundwork);
      return;
    }
    auto* memory = static_cast<std::byte*>(execution.workspace.data);
    const auto part = [&](std::size_t offset, std::size_t bytes) {
      return Execution{execution.stream, {memory + offset, bytes}, execution.max_sms};
    };
    run(memory, part(result_bytes() + quantize_bytes(), product_bytes()), part(result_bytes(), quantize_bytes()),
        groundwork);
  }

 private:
  void run(void* memory, const Execution& first, const Execution& second, Groundwork groundwork) const {
    run_product(product(memory), call_.options.tuning, first, groundwork);
    quantize(result(memory), call_.out, call_.options.out_scales.value_or(MutableTensorView()), how_, second);
  }

  [[nodiscard]] MutableTensorView result(void* memory) const {
    return {memory, DType::f32, shape_, contiguous_strides(padded_), call_.out.device};
  }

  [[nodiscard]] Problem product(void* memory) const {
    GemmOptions plain = call_.options;
    plain.quantize.reset();
    Problem problem = reduce(Call{call_.a, call_.b, call_.groups, result(memory), plain});
    problem.groups.zero_rest = true;  // `quantize` reads every row
    return problem;
  }

  [[nodiscard]] std::size_t result_bytes() const {
    return static_cast<std::size_t>(TensorView(nullptr, DType::f32, padded_).elements()) * sizeof(float);
  }
  [[nodiscard]] std::size_t product_bytes() const {
    return product_workspace_bytes(product(nullptr), call_.options.tuning);
  }
  [[nodiscard]] std::size_t quantize_bytes() const {
    return quantize_workspace_bytes(result(nullptr), call_.out, how_);
  }

  const Call& call_;
  QuantizeOptions how_;
  Dims shape_;
  Dims padded_;
};

/// Each element of the residual is the one that `out` puts in its place.
bool adds_in_place(const Problem& problem) {
  if (!problem.residual) return false;
  const View4& residual = *problem.residual;
  for (int axis = 0; axis < 4; ++axis) {
    if (residual.shape[axis] > 1 && residual.stride[axis] != problem.out.stride[axis]) return false;
  }
  return residual.data == problem.out.data && residual.dtype == problem.out.dtype;
}

void check_memory(const Call& call, bool in_place, const Execution& execution, std::size_t workspace_bytes) {
  const GemmOptions& options = call.options;
  check::Footprint memory;
  memory.reads("a", "a.scale", call.a);
  memory.reads("b", "b.scale", call.b);
  memory.reads("bias", options.bias);
  if (!in_place) memory.reads("residual", options.residual);
  if (call.groups != nullptr) memory.reads({"offsets", call.groups->offsets});
  const auto* given = options.quantize ? std::get_if<TensorView>(&options.quantize->scale) : nullptr;
  if (given != nullptr) memory.reads({"the given scale", *given});

  memory.writes({"out", call.out});
  if (options.quantize && options.out_scales) {
    // As in `quantize`, a given scale may be its own output.
    const auto is_given = [&](const MutableTensorView& view) { return given != nullptr && given->data == view.data; };
    const std::optional<MutableTensorView>& global = options.quantize->global_scale;
    if (global || !is_given(*options.out_scales)) memory.writes({"out_scales", *options.out_scales});
    if (global && !is_given(*global)) memory.writes({"global_scale", *global});
  }
  memory.runs_with(execution, workspace_bytes);
}

std::vector<Kernel> kernels(const Call& call, const runtime::Architecture& arch) {
  const Dims shape = check_call(call);
  const std::optional<QuantizeOptions>& how = call.options.quantize;
  return how && !fuses(call, *how) ? TwoSteps(call, shape).kernels(arch)
                                   : gpu_kernels(reduce(call), call.options.tuning, arch);
}

OutputSpec output(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped) {
  const OutputSpec result = ops::gemm::result_of(a, b, options, grouped);
  return options.quantize ? ops::gemm::quantized_result(result.shape, options).data : result;
}

OutputSpec out_scales(const Operand& a, const Operand& b, const GemmOptions& options, bool grouped) {
  return ops::gemm::quantized_result(ops::gemm::result_of(a, b, options, grouped).shape, options).scale;
}

}  // namespace

CheckedCall::CheckedCall(const Call& call)
    : call_(call),
      shape_(check_call(call)),
      two_steps_(TwoSteps::serve(call)),
      problem_(two_steps_ ? Problem() : reduce(call)),
      workspace_bytes_(two_steps_ ? TwoSteps(call, shape_).workspace_bytes()
                                  : product_workspace_bytes(problem_, call.options.tuning)) {}

void CheckedCall::run(const Execution& execution, Groundwork groundwork) const {
  check_memory(call_, !two_steps_ && adds_in_place(problem_), execution, workspace_bytes_);
  two_steps_ ? TwoSteps(call_, shape_).run(execution, groundwork)
             : run_product(problem_, call_.options.tuning, execution, groundwork);
}

void gemm(const Operand& a, const Operand& b, const MutableTensorView& out, const GemmOptions& options,
          const Execution& execution) {
  CheckedCall({a, b, nullptr, out, options}).run(execution);
}

OutputSpec gemm_output(const Operand& a, const Operand& b, const GemmOptions& options) {
  return output(a, b, options, false);
}

OutputSpec gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options) {
  return out_scales(a, b, options, false);
}

std::size_t gemm_workspace_bytes(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options) {
  return CheckedCall({a, b, nullptr, out, options}).workspace_bytes();
}

std::vector<Kernel> gemm_kernels(const Operand& a, const Operand& b, const MutableTensorView& out,
                                 const GemmOptions& options, std::string_view arch) {
  return kernels({a, b, nullptr, out, options}, runtime::architecture_named(arch));
}

void grouped_gemm(const Operand& a, const Operand& b, const RowGroups& groups, const MutableTensorView& out,
                  const GemmOptions& options, const Execution& execution) {
  CheckedCall({a, b, &groups, out, options}).run(execution);
}

OutputSpec grouped_gemm_output(const Operand& a, const Operand& b, const GemmOptions& options) {
  return output(a, b, options, true);
}

OutputSpec grouped_gemm_out_scales(const Operand& a, const Operand& b, const GemmOptions& options) {
  return out_scales(a, b, options, true);
}

std::size_t grouped_gemm_workspace_bytes(const Operand& a, const Operand& b, const RowGroups& groups,
                                         const MutableTensorView& out, const GemmOptions& options) {
  return CheckedCall({a, b, &groups, out, options}).workspace_bytes();
}

std::vector<Kernel> grouped_gemm_kernels(const Operand& a, const Operand& b, const RowGroups& groups,
                                         const MutableTensorView& out, const GemmOptions& options,
                                         std::string_view arch) {
  return kernels({a, b, &groups, out, options}, runtime::architecture_named(arch));
}

}  // namespace samebits
