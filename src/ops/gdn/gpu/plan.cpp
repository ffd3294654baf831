#include <algorithm>
#include <limits>

#include "samebits/text.h"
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

DecodeConfig decode_config(const Operands& o, Split split) {
  return {o.q.dtype, o.sequences.state.dtype, o.sequences.snapshot_steps > 0, split, o.key_dim()};
}

SolveConfig solve_config(const Operands& o) { return {o.q.dtype, static_cast<u8>(o.key_dim() / 16)}; }

SweepConfig sweep_config(const Operands& o) {
  return {o.q.dtype, o.sequences.state.dtype, static_cast<u16>(o.key_dim())};
}

std::size_t record_bytes(const Operands& o) { return o.sequences.tiles(chunk_tokens) * o.heads() * Record::bytes; }

/// The rows of a wide block may be more than a head has.
bool fits(const Operands& o, Split split) { return o.value_dim() % decode_config(o, split).rows() == 0; }

/// Of one sequence.
i64 decode_blocks(const Operands& o, Split split) {
  return i64{o.heads()} * (o.value_dim() / decode_config(o, split).rows());
}

/// From so many tokens on, a sequence is bound by arithmetic and not by its state's bytes.
constexpr int prompt_tokens = 32;

/// For prompts of one length: the split that gives the fullest SM the least to do.
Split split_for_prompts(const Operands& o, std::initializer_list<Split> splits, int sms) {
  const int tokens = o.sequences.tokens / (o.sequences.packed ? greater(o.sequences.count, 1) : 1);
  return std::ranges::min(splits, {}, [&](Split split) {
    if (!fits(o, split)) return std::numeric_limits<i64>::max();
    // An H100's nanoseconds for a block and token, with the wait that only another block on the SM hides, and for a
    // block's state.
    const DecodeConfig config = decode_config(o, split);
    const i64 blocks = ceil_div<i64>(o.sequences.count * decode_blocks(o, split), sms);
    const i64 for_token = config.by_split(235, 127, 400) + (blocks == 1 ? config.by_split(125, 0, 45) : 0);
    return blocks * (tokens * for_token + config.by_split(800, 2800, 12000));
  });
}

void run_decode(const runtime::Gpu& gpu, const Operands& o, int split, int max_sms) {
  using enum Split;
  const recurrent::Sequences& sequences = o.sequences;
  const int sms = gpu.traits().sms;
  const auto aligned = [](const View4& view) { return recurrent::aligned(view, 3, 16); };
  DecodeParams params = {.operands = o,
                         .items = {},
                         .ratio = core::Divisor(o.ratio),
                         .aligned = aligned(o.q) && aligned(o.k) && aligned(o.v) && aligned(o.out)};
  const auto launch = [&](Split how, Spans spans, int count) {
    const DecodeConfig config = decode_config(o, how);
    params.items = Items::of(count, o.heads(), o.value_dim() / config.rows());
    params.resident = sms * config.blocks_per_sm();
    params.lead = 2 * sms;  // from 4 on, an FP32 state's lines leave L2 before they are used
    params.spans = spans;
    gpu.launch(gpu.function(config),
               {.blocks = recurrent::blocks_for(params.items.count, max_sms),
                .threads = config.threads(),
                .shared_bytes = config.shared_bytes(sequences.tokens)},
               &params);
  };
  if (split != 0) {
    const auto chosen = static_cast<Split>(split - 1);
    return launch(fits(o, chosen) ? chosen : steps, Spans::all, sequences.spans());
  }
  if (!sequences.packed) {
    const bool prompts = sequences.tokens >= prompt_tokens;
    return launch(prompts ? split_for_prompts(o, {steps, narrow, wide}, sms) : steps, Spans::all, sequences.spans());
  }

  // Packed lengths are on the device. A span is long if, unless it is narrow, it would outlast all the others' work.
  params.long_tokens = static_cast<int>(
      greater<i64>(prompt_tokens, sequences.tokens / ceil_div(i64{4} * sms, decode_blocks(o, narrow))));
  const int longest = sequences.tokens - greater(sequences.count - 1, 0);  // if none is empty
  if (longest < params.long_tokens) return launch(steps, Spans::all, sequences.spans());
  launch(narrow, Spans::long_ones, lesser(sequences.spans(), sequences.tokens / params.long_tokens));
  const bool prompts = params.long_tokens > prompt_tokens && sequences.tokens >= i64{prompt_tokens} * sequences.count;
  launch(prompts ? split_for_prompts(o, {steps, wide}, sms) : steps, Spans::short_ones, sequences.spans());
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

  // A sweep of few blocks leaves SMs idle, and the solver can have those. It then fills each with one block, so that it
  // leaves the others empty. Packed sequences are solved in turn, which would keep all but the first waiting.
  const int sms = gpu.traits().limited_to(execution.max_sms).sms;
  const i64 sweep_blocks = i64{sequences.count} * o.heads() * (o.value_dim() / SweepConfig::rows);
  params.overlapped = 5 * sweep_blocks <= i64{3} * sms && (!sequences.packed || sequences.count == 1) &&
                      sequences.tokens > chunk_tokens;
  const int team_warps = lesser(o.ratio, SolveConfig::heads);
  const int teams = params.overlapped ? solve.teams_per_sm(team_warps) : 1;
  const int solve_sms = params.overlapped ? sms - static_cast<int>(sweep_blocks) : execution.max_sms;
  gpu.launch(solve_function,
             {.blocks = recurrent::blocks_for(params.items.count, solve_sms),
              .threads = teams * team_warps * core::warp_threads,
              .shared_bytes = teams * solve.team_bytes()},
             &params);

  // Blocks that stay load their next item while they finish the last. Items of unequal lengths are better dealt out by
  // the hardware.
  params.items = Items::of(sequences.spans(), o.heads(), o.value_dim() / SweepConfig::rows);
  const int most_blocks = sequences.packed ? execution.max_sms : sms;
  gpu.launch(sweep_function,
             {.blocks = recurrent::blocks_for(params.items.count, most_blocks),
              .threads = SweepConfig::threads,
              .shared_bytes = sweep.shared_bytes()},
             &params);
}

}  // namespace

Kernel kernel_of(const DecodeConfig& c) {
  constexpr const char* splits[] = {"steps", "narrow", "wide"};
  const char* split = splits[static_cast<int>(c.split)];
  return kernel("decode", "DecodeConfig",
                concat(c.input, '_', c.state, "_k", c.key_dim, c.snapshots ? "_snapshots" : "",
                       c.split != Split::steps ? concat('_', split) : ""),
                "samebits::DType::", c.input, ", samebits::DType::", c.state, ", ", c.snapshots,
                ", samebits::ops::gdn::Split::", split, ", ", c.key_dim);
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
  std::vector<Kernel> kernels;
  if (form == Form::decode) {
    for (const Split split : {Split::steps, Split::narrow, Split::wide}) {
      if (fits(o, split)) kernels.push_back(kernel_of(decode_config(o, split)));
    }
    return kernels;
  }
  kernels = {kernel_of(solve_config(o)), kernel_of(sweep_config(o))};
  for (const View4& view : {o.q, o.k, o.v}) repack::list_kernels(view, kernels);
  return kernels;
}

void add_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch) {
  using enum DType;
  constexpr DecodeConfig decodes[] = {
      // input, state, snapshots, split, key_dim
      {bf16, bf16, false, Split::steps, 128}, {bf16, f32, false, Split::narrow, 128},
      {bf16, f32, false, Split::wide, 128},   {f16, f32, true, Split::steps, 256},
      {f16, bf16, true, Split::narrow, 64},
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
