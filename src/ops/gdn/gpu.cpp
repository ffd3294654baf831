#include "common/fail.h"
#include "ops/gdn/problem.h"
#include "ops/kernels.h"
#include "ops/recurrent/check.h"
#include "ops/repack/repack.h"
#include "ops/tma_views.h"

namespace samebits::ops::gdn {
namespace {

template <class... Fields>
Kernel kernel(const char* function, const char* config, const std::string& suffix, const Fields&... fields) {
  return {
      .name = concat("gdn_", function, '_', suffix),
      .header = concat("ops/gdn/sm90_", function, ".cuh"),
      .expression = concat("samebits::ops::gdn::", function, "<samebits::ops::gdn::", config, '{', fields..., "}>")};
}

DecodeConfig decode_config(const Operands& o, bool spread) {
  return {o.q.dtype, o.sequences.state.dtype, o.sequences.snapshot_steps > 0, spread, o.key_dim()};
}

SolveConfig solve_config(const Operands& o) { return {o.q.dtype, static_cast<u8>(o.key_dim() / 16)}; }

SweepConfig sweep_config(const Operands& o) {
  return {o.q.dtype, o.sequences.state.dtype, static_cast<u16>(o.key_dim())};
}

std::size_t record_bytes(const Operands& o) { return o.sequences.tiles(chunk_tokens) * o.heads() * Record::bytes; }

void run_decode(const runtime::Gpu& gpu, const Operands& o, int split, int max_sms) {
  const recurrent::Sequences& sequences = o.sequences;
  const int sms = gpu.traits().sms;
  const i64 spread_blocks = i64{o.heads()} * (o.value_dim() / decode_config(o, true).rows());  // of one sequence
  DecodeParams params = {.operands = o,
                         .items = {},
                         .ratio = core::Divisor(o.ratio),
                         .aligned = recurrent::aligned(o.q, 3, 16) && recurrent::aligned(o.k, 3, 16)};
  const auto launch = [&](bool spread, Spans spans, int count) {
    const DecodeConfig config = decode_config(o, spread);
    params.items = Items::of(count, o.heads(), o.value_dim() / config.rows());
    params.resident = sms * config.blocks_per_sm();
    params.lead = 2 * sms;  // from 4 on, an FP32 state's lines leave L2 before they are used
    params.spans = spans;
    // Blocks that start while another kernel drains go wherever there is room. Those that may each have an SM must
    // leave no room for a second.
    const bool alone = spread && (spans == Spans::long_ones || sequences.count * spread_blocks <= sms);
    const int shared_bytes =
        greater(config.shared_bytes(sequences.tokens), alone ? core::sm90_shared_bytes / 2 + 1024 : 0);
    gpu.launch(gpu.function(config),
               {.blocks = recurrent::blocks_for(params.items.count, max_sms),
                .threads = config.threads(),
                .shared_bytes = shared_bytes},
               &params);
  };

  // Packed lengths are on the device. A span is long if, without spreading, it would outlast all the others' work.
  constexpr int worth_spreading = 32;
  params.long_tokens =
      static_cast<int>(greater<i64>(worth_spreading, sequences.tokens / ceil_div(i64{4} * sms, spread_blocks)));
  const int longest =
      sequences.packed ? sequences.tokens - greater(sequences.count - 1, 0) : sequences.tokens;  // if none is empty
  if (split == 0 && sequences.packed && longest >= params.long_tokens) {
    launch(true, Spans::long_ones, lesser(sequences.spans(), sequences.tokens / params.long_tokens));
    launch(false, Spans::short_ones, sequences.spans());
  } else {
    const bool few_and_long = longest >= worth_spreading && sequences.count * spread_blocks <= i64{2} * sms;
    launch(split == 0 ? few_and_long : split == 2, Spans::all, sequences.spans());
  }
}

void run_prefill(const runtime::Gpu& gpu, const Operands& o, const Execution& execution) {
  runtime::require_wgmma(*gpu.traits().arch, "gdn_prefill");
  const recurrent::Sequences& sequences = o.sequences;
  const SweepConfig sweep = sweep_config(o);
  const SolveConfig solve = solve_config(o);
  const runtime::Function sweep_function = gpu.function(sweep);
  const runtime::Function solve_function = gpu.function(solve);

  auto* workspace = static_cast<std::byte*>(execution.workspace.data) + record_bytes(o);
  const auto map = [&](const View4& view, core::TileShape tile) {
    return token_map(gpu, repack::addressable(gpu, view, workspace), tile, 1);
  };
  PrefillParams params = {
      .q = map(o.q, sweep.key_tile()),
      .k = map(o.k, sweep.key_tile()),
      .v = map(o.v, sweep.value_tile()),
      .operands = o,
      .records = static_cast<u8*>(execution.workspace.data),
      .items = Items::of(sequences.tiles(chunk_tokens), o.heads() / o.ratio, ceil_div(o.ratio, SolveConfig::heads)),
      .aligned = recurrent::aligned(o.out, 3, 16)};
  gpu.launch(solve_function,
             {.blocks = recurrent::blocks_for(params.items.count, execution.max_sms),
              .threads = lesser(o.ratio, SolveConfig::heads) * core::warp_threads,
              .shared_bytes = solve.shared_bytes()},
             &params);

  // Blocks that stay load their next item while they finish the last. Items of unequal lengths are better dealt out by
  // the hardware.
  params.items = Items::of(sequences.spans(), o.heads(), o.value_dim() / SweepConfig::rows);
  const int most_blocks = sequences.packed ? execution.max_sms : gpu.traits().limited_to(execution.max_sms).sms;
  gpu.launch(sweep_function,
             {.blocks = recurrent::blocks_for(params.items.count, most_blocks),
              .threads = SweepConfig::threads,
              .shared_bytes = sweep.shared_bytes()},
             &params);
}

}  // namespace

Kernel kernel_of(const DecodeConfig& c) {
  return kernel(
      "decode", "DecodeConfig",
      concat(c.input, '_', c.state, "_k", c.key_dim, c.snapshots ? "_snapshots" : "", c.spread ? "_spread" : ""),
      "samebits::DType::", c.input, ", samebits::DType::", c.state, ", ", c.snapshots, ", ", c.spread, ", ", c.key_dim);
}

Kernel kernel_of(const SolveConfig& c) {
  return kernel("solve", "SolveConfig", concat(c.input, "_k", 16 * c.key_steps), "samebits::DType::", c.input, ", ",
                +c.key_steps);
}

Kernel kernel_of(const SweepConfig& c) {
  return kernel("sweep", "SweepConfig", concat(c.input, '_', c.state, "_k", c.key_dim), "samebits::DType::", c.input,
                ", samebits::DType::", c.state, ", ", c.key_dim);
}

std::size_t prefill_workspace_bytes(const Operands& o) {
  return record_bytes(o) + repack::workspace_bytes(o.q) + repack::workspace_bytes(o.k) + repack::workspace_bytes(o.v);
}

std::vector<Kernel> gpu_kernels(const Operands& o, Form form) {
  if (form == Form::decode) return {kernel_of(decode_config(o, false)), kernel_of(decode_config(o, true))};
  std::vector<Kernel> kernels = {kernel_of(solve_config(o)), kernel_of(sweep_config(o))};
  for (const View4& view : {o.q, o.k, o.v}) repack::list_kernels(view, kernels);
  return kernels;
}

void add_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch) {
  using enum DType;
  constexpr DecodeConfig decodes[] = {
      // input, state, snapshots, spread, key_dim
      {bf16, bf16, false, false, 128},
      {bf16, f32, false, true, 128},
      {f16, f32, true, false, 256},
      {f16, bf16, true, true, 64},
  };
  for (const DecodeConfig& config : decodes) kernels.push_back(kernel_of(config));
  if (arch.has_tcgen05()) return;
  kernels.push_back(kernel_of(SolveConfig{bf16, 8}));
  kernels.push_back(kernel_of(SweepConfig{bf16, f32, 128}));
  kernels.push_back(kernel_of(SweepConfig{f16, bf16, 256}));
}

void run_gpu(const Operands& operands, Form form, const GdnTuning& tuning, int device, const Execution& execution) {
  const runtime::Gpu gpu(device, execution.stream);
  form == Form::decode ? run_decode(gpu, operands, tuning.split, execution.max_sms)
                       : run_prefill(gpu, operands, execution);
}

}  // namespace samebits::ops::gdn
