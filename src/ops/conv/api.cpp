// The public functions: check everything, then run on the CPU, or choose the kernel and launch it.
#include "samebits/text.h"
#include "ops/conv/problem.h"
#include "ops/kernels.h"
#include "ops/recurrent/check.h"
#include "runtime/gpu.h"
#include "samebits/conv.h"

namespace samebits {
namespace ops::conv {
namespace {

using enum Error::Kind;

Params describe(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                const MutableTensorView& out, const CausalConv1dOptions& options) {
  const check::DTypes float_types = {DType::bf16, DType::f16, DType::f32};
  check::tensor({"x", x}, float_types, x.device);
  check::tensor({"weight", weight}, float_types, x.device);
  check::tensor({"state", state}, {x.dtype}, x.device);
  check::tensor({"out", out}, {x.dtype}, x.device);
  recurrent::check_token_axes({"x", x}, "T, C", options.sequences);
  check::shape({"out", out}, x.shape);
  const i64 channels = x.shape[-1];
  if (weight.rank() != 2 || weight.shape[0] != channels || weight.shape[1] < 2 || weight.shape[1] > max_width) {
    fail(value, "weight has shape ", weight.shape, "; it must be [", channels, ", W], with W from 2 to ", max_width);
  }
  check::activation(options.activation);
  if (options.activation.kind != ActivationKind::none && options.activation.kind != ActivationKind::silu) {
    fail(value, "activation is of kind ", static_cast<int>(options.activation.kind), "; it must be silu or none");
  }

  const i64 width = weight.shape[1];
  const i64 history = state.rank() == 3 && state.shape[2] == width ? width : width - 1;
  const Params params = {
      .x = recurrent::token_view(x, options.sequences),
      .out = recurrent::token_view(out, options.sequences),
      .weight = {const_cast<void*>(weight.data),
                 weight.dtype,
                 {channels, width, 1, 1},
                 {weight.strides[0], weight.strides[1]}},
      .bias = check::vector("bias", options.bias, channels, float_types, x.device),
      .activation = options.activation,
      .sequences = recurrent::describe({"x", x}, state, {channels, history}, options.sequences),
  };
  // The kernel numbers its channels and its blocks in ints.
  if (channels >= i64{1} << 30 || params.sequences.tiles(tile_tokens) * ceil_div<i64>(channels, threads) >= i64{1}
                                                                                                                << 31) {
    fail(value, "x has shape ", x.shape, " in ", params.sequences.count, " sequences; that is too many for one call");
  }
  return params;
}

Layout layout_of(const Params& p) {
  constexpr int channels = Config{.layout = Layout::adjacent_steps}.channels();
  const int run_bytes = channels * size_of(p.x.dtype);
  const auto dense = [&](const View4& view) { return view.stride[2] == 1 && recurrent::aligned(view, 2, run_bytes); };
  if (p.x.shape[2] % channels != 0 || !dense(p.x) || !dense(p.out)) return Layout::any;
  if (p.weight.stride[0] != p.weight.shape[1] || p.weight.stride[1] != 1 || !recurrent::aligned(p.weight, 0, 16)) {
    return Layout::any;
  }

  const i64 history = p.sequences.state.shape[2];
  const auto both = [&](auto holds) { return holds(p.sequences.state) && holds(p.sequences.snapshots); };
  const auto contiguous = [&](const View4& view) {
    return view.stride[1] == history && (view.stride[2] == 1 || history == 1);
  };
  const auto transposed = [&](const View4& view) { return view.stride[1] == 1 && view.stride[2] % channels == 0; };
  if (!recurrent::states_aligned(p.sequences, 1, 16)) return Layout::any;
  return both(contiguous) ? Layout::adjacent_steps : both(transposed) ? Layout::adjacent_channels : Layout::any;
}

Config config_of(const Params& p, bool brief) {
  return {.x = p.x.dtype,
          .weight = p.weight.dtype,
          .width = static_cast<u8>(p.weight.shape[1]),
          .history = static_cast<u8>(p.sequences.state.shape[2]),
          .silu = p.activation.kind == ActivationKind::silu,
          .layout = layout_of(p),
          .brief = brief};
}

void run_gpu(Params params, int device, const Execution& execution) {
  const runtime::Gpu gpu(device, execution.stream);
  const recurrent::Sequences& sequences = params.sequences;
  const Config config = config_of(params, sequences.tokens <= i64{4} * (sequences.packed ? sequences.count : 1));
  params.slices = core::Divisor(ceil_div(static_cast<int>(params.x.shape[2]), threads * config.channels()));
  params.items = static_cast<u32>(sequences.tiles(tile_tokens) * params.slices.value());
  params.resident = gpu.traits().sms * config.blocks_per_sm();
  gpu.launch(gpu.function(config),
             {.blocks = recurrent::blocks_for(params.items, execution.max_sms), .threads = threads}, &params);
}

}  // namespace

Kernel kernel_of(const Config& c) {
  constexpr const char* layouts[] = {"any", "adjacent_channels", "adjacent_steps"};
  const char* layout = layouts[static_cast<int>(c.layout)];
  return {.name = concat("conv_", c.x, '_', c.weight, "_w", +c.width, "_s", +c.history, c.silu ? "_silu_" : "_", layout,
                         c.brief ? "_brief" : ""),
          .header = "ops/conv/gpu/conv.cuh",
          .expression = concat("samebits::ops::conv::convolve<samebits::ops::conv::Config{samebits::DType::", c.x,
                               ", samebits::DType::", c.weight, ", ", +c.width, ", ", +c.history, ", ", c.silu,
                               ", samebits::ops::conv::Layout::", layout, ", ", c.brief, "}>")};
}

void add_representatives(std::vector<Kernel>& kernels) {
  using enum DType;
  kernels.push_back(kernel_of({bf16, bf16, 4, 3, true, Layout::adjacent_steps}));
  kernels.push_back(kernel_of({f32, f16, 3, 3, false, Layout::adjacent_channels, true}));
  kernels.push_back(kernel_of({f16, f32, 2, 1, false, Layout::any}));
}

}  // namespace ops::conv

void causal_conv1d(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                   const MutableTensorView& out, const CausalConv1dOptions& options, const Execution& execution) {
  const ops::conv::Params params = ops::conv::describe(x, weight, state, out, options);
  check::Footprint memory;
  memory.reads({"x", x});
  memory.reads({"weight", weight});
  memory.reads("bias", options.bias);
  ops::recurrent::list_memory(memory, state, options.sequences);
  memory.writes({"out", out});
  memory.runs_with(execution, 0);

  if (out.elements() == 0) return;
  x.device.is_cuda() ? ops::conv::run_gpu(params, x.device.index, execution) : run_cpu(params);
}

std::vector<Kernel> causal_conv1d_kernels(const TensorView& x, const TensorView& weight, const MutableTensorView& state,
                                          const MutableTensorView& out, const CausalConv1dOptions& options) {
  const ops::conv::Params params = ops::conv::describe(x, weight, state, out, options);
  return {kernel_of(ops::conv::config_of(params, false)), kernel_of(ops::conv::config_of(params, true))};
}

}  // namespace samebits
