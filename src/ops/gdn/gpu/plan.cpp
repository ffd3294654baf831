// The back end of `gdn_decode`, for every GPU.
#include <algorithm>
#include <limits>

#include "ops/gdn/gpu/config.h"
#include "ops/gdn/problem.h"
#include "ops/recurrent/check.h"

namespace samebits::ops::gdn::gpu {
namespace {

DecodeConfig decode_config(const Operands& o, Split split) {
  return {o.q.dtype, o.sequences.state.dtype, o.sequences.snapshot_steps > 0, split, o.key_dim()};
}

/// The form of a split that fits the architecture's shared memory.
Split form_for(const Architecture& arch, Split split) {
  return split == Split::narrow && arch.portable() ? Split::compact : split;
}

/// The rows of a wide block may be more than a head has.
bool fits(const Operands& o, Split split) { return o.value_dim() % decode_config(o, split).rows() == 0; }

/// The blocks that one sequence takes.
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

void plan_decode(const Problem& problem, Plan& plan) {
  using enum Split;
  const Operands& o = problem.operands;
  for (const Split split : {steps, narrow, wide}) {
    if (plan.lists() && fits(o, split)) plan.list(decode_config(o, form_for(plan.arch(), split)));
  }
  if (problem.empty()) return;

  const recurrent::Sequences& sequences = o.sequences;
  const int sms = plan.all_sms();
  const auto aligned = [](const View4& view) { return recurrent::aligned(view, 3, 16); };
  DecodeParams params = {.operands = o,
                         .items = {},
                         .ratio = core::Divisor(o.ratio),
                         .aligned = aligned(o.q) && aligned(o.k) && aligned(o.v) && aligned(o.out)};
  const auto launch = [&](Split how, Spans spans, int count) {
    const DecodeConfig config = decode_config(o, form_for(plan.arch(), how));
    params.items = Items::of(count, o.heads(), o.value_dim() / config.rows());
    params.resident = sms * config.blocks_per_sm();
    params.lead = 2 * sms;  // from 4 on, an FP32 state's lines leave L2 before they are used
    params.spans = spans;
    plan.launch(config,
                {.blocks = plan.blocks(params.items.count),
                 .threads = config.threads(),
                 .shared_bytes = config.shared_bytes(sequences.tokens)},
                params);
  };
  if (const int split = problem.tuning.split; split != 0) {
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

void list_representatives(Plan& plan) {
  using enum DType;
  constexpr DecodeConfig decodes[] = {
      // input, state, snapshots, split, key_dim
      {bf16, bf16, false, Split::steps, 128}, {bf16, f32, false, Split::narrow, 128},
      {bf16, f32, false, Split::wide, 128},   {f16, f32, true, Split::steps, 256},
      {f16, bf16, true, Split::narrow, 64},
  };
  for (DecodeConfig config : decodes) {
    config.split = form_for(plan.arch(), config.split);
    plan.list(config);
  }
}

}  // namespace

constexpr Backend<Problem> decode = {Backend<Problem>::supports_all, plan_decode, list_representatives};

}  // namespace samebits::ops::gdn::gpu
