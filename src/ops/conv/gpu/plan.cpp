#include "ops/conv/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::conv {
namespace {

constexpr int channels = Config{.layout = Layout::adjacent_steps}.channels();

/// Whether a thread can move its channels of a token at once.
bool dense(const View4& view) {
  return view.shape[2] % channels == 0 && view.stride[2] == 1 &&
         recurrent::aligned(view, 2, channels * size_of(view.dtype));
}

Layout layout_of(const Params& p) {
  if (!dense(p.x) || !dense(p.out)) return Layout::any;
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

}  // namespace

void gpu::plan(Params params, Plan& plan) {
  if (plan.lists()) {
    for (const bool brief : {false, true}) plan.list(config_of(params, brief));
  }
  if (params.empty()) return;
  const recurrent::Sequences& sequences = params.sequences;
  const Config config = config_of(params, sequences.tokens <= i64{4} * (sequences.packed ? sequences.count : 1));
  params.slices = core::Divisor(ceil_div(static_cast<int>(params.x.shape[2]), threads * config.channels()));
  params.items = static_cast<u32>(sequences.tiles(tile_tokens) * params.slices.value());
  params.resident = plan.all_sms() * config.blocks_per_sm();
  plan.launch(config, {.blocks = plan.blocks(params.items), .threads = threads}, params);
}

void gpu::plan(Backward problem, Plan& plan) {
  Params& p = problem.forward;
  const BackwardConfig config = {p.x.dtype, static_cast<u8>(p.weight.shape[1]),
                                 p.activation.kind == ActivationKind::silu,
                                 static_cast<u8>(dense(p.x) && dense(p.out) && dense(problem.dx) ? channels : 1)};
  plan.list(config);
  if (p.empty()) return;
  p.slices = core::Divisor(ceil_div(problem.totals.length, threads * config.channels));
  p.items = static_cast<u32>(problem.totals.tiles * p.slices.value());
  plan.launch(config, {.blocks = plan.blocks(p.items), .threads = threads}, problem);
}

void list_representatives(Plan& plan) {
  using enum DType;
  plan.list(Config{bf16, bf16, 4, 3, true, Layout::adjacent_steps});
  plan.list(Config{f32, f16, 3, 3, false, Layout::adjacent_channels, true});
  plan.list(Config{f16, f32, 2, 1, false, Layout::any});
  plan.list(BackwardConfig{bf16, 4, true, channels});
  plan.list(recurrent::TotalsConfig{});
}

}  // namespace samebits::ops::conv
