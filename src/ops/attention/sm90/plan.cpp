#include "ops/attention/common/plan.h"

#include <algorithm>
#include <bit>

#include "samebits/text.h"
#include "ops/kernels.h"

namespace samebits::ops::attention {
namespace {

// A workspace is sized without a GPU at hand, so it is sized for the most SMs that a Hopper chip has.
constexpr int max_sms = 144;
constexpr i64 max_slot_bytes = 32 << 20;

bool has_head_scales(const Problem& problem) { return problem.q_scale.stride != 0; }

/// A warp's 16 rows must hold whole tokens for the TMA unit to store them. A thread has one softmax scale for its two
/// rows, which lie 8 apart.
Heads heads_of(const Problem& problem) {
  const auto group = static_cast<u32>(problem.heads() / problem.kv_heads());
  const bool scale_per_head = has_head_scales(problem);
  return {.count = problem.heads(),
          .group = core::Divisor(static_cast<int>(group)),
          .exact_log2 = std::min(std::countr_zero(group), scale_per_head ? 3 : 4),
          .padded_log2 = std::min(std::countr_zero(std::bit_ceil(group)), scale_per_head ? 3 : 7)};
}

/// The most segments that one sequence's keys can touch.
int max_segments(const Sequences& s) {
  return ceil_div(s.kv_rows + (s.kv_positions ? key_segment - 1 : 0), key_segment);
}

bool fits_lanes(const Sequences& s) { return s.count_with_padding() <= Queue::max_entries_in_lanes; }

/// Whether a KV head has so few query rows that one warpgroup reads its keys, once. Of a packed q the host knows only
/// the average. One token a sequence is a decode step, and so are a few in a batch too small to hide a long prompt.
bool decodes(const Problem& problem, const Heads& heads) {
  const Sequences& s = problem.sequences;
  const i64 pack = std::bit_ceil<u32>(heads.group.value());
  const bool on_average = s.q_rows <= s.count || (fits_lanes(s) && s.q_rows * pack <= i64{core::warp_rows} * s.count);
  return (s.q_offsets && on_average ? 1 : greater(s.q_rows, 1)) * pack <= core::warpgroup_rows;
}

/// A dense batch needs no queue, unless its rows are too few to fill the chip or a block. Planning one takes about as
/// long as three tiles.
bool needs_queue(const Problem& problem, const Heads& heads) {
  const Sequences& s = problem.sequences;
  if (s.q_offsets || s.kv_offsets || problem.pages.table) return true;
  if (i64{s.q_rows} * heads.group.value() <= core::warpgroup_rows) {
    return s.kv_rows > (heads.packs_per_kv_head(heads.exact_log2) == 1 ? key_segment : key_tile);
  }
  return i64{s.count} * heads.blocks(s.q_rows, heads.exact_log2) <= max_sms / 2 && s.kv_rows > 2 * key_segment;
}

/// Whether a dense call is so short that a launch to transpose an FP8 V costs more than each block's doing that itself.
bool transposes_in_place(const Problem& problem, const Heads& heads, const AttentionTuning& tuning) {
  const Sequences& s = problem.sequences;
  const i64 blocks = i64{s.count} * heads.blocks(s.q_rows, heads.exact_log2);
  return tuning.cluster == 0 && tuning.query_tile == 0 && blocks * ceil_div(s.kv_rows, key_tile) <= i64{16} * max_sms;
}

/// A third warpgroup fills the gaps in the others' softmax, so a block takes little longer for half as many rows again.
int consumers_for(const Problem& problem, const Heads& heads, int sms) {
  const auto rounds = [&](int consumers) {
    const int runs = ceil_div(problem.sequences.q_rows, consumers * core::warpgroup_rows >> heads.exact_log2);
    return static_cast<float>(ceil_div<i64>(i64{problem.batch()} * heads.packs(heads.exact_log2) * runs, sms));
  };
  return rounds(3) * 1.3F < rounds(2) ? 3 : 2;
}

/// A pair of blocks halves the traffic from L2. But it walks the tiles that either block needs, and it has a spare
/// block where a sequence ends.
int cluster_for(const Problem& problem, int block_tokens, int sms) {
  const Sequences& s = problem.sequences;
  const int blocks = ceil_div(s.q_rows, block_tokens);
  const bool masked = s.left < open_side || s.right < open_side;
  const i64 keys = std::min(i64{s.kv_rows}, i64{s.left} + s.right + 1);
  const bool few_spare_blocks = blocks % 2 == 0 || blocks > 64;
  const bool few_spare_tiles = !masked || 2 * block_tokens <= key_tile || keys >= i64{64} * key_tile;
  return sms > 1 && few_spare_blocks && few_spare_tiles && keys > key_tile ? 2 : 1;
}

/// How many packs run together: as many as leave their K and V room in L2. Each half of L2 keeps its own copy.
int band_packs(const Problem& problem, int packs_per_kv_head, i64 l2_bytes) {
  const i64 head_bytes = problem.k.shape[1] * (problem.k.shape[3] + problem.v.shape[3]) * size_of(problem.k.dtype);
  const i64 kv_heads =
      clamped<i64>(l2_bytes / 3 / std::max<i64>(head_bytes, 1), 1, problem.k.shape[0] * problem.k.shape[2]);
  return static_cast<int>(kv_heads) * packs_per_kv_head;
}

Grid grid_of(const Problem& problem, const Heads& heads, int tokens, int cluster, i64 l2_bytes) {
  const int packs = problem.batch() * heads.packs(heads.exact_log2);
  const int runs = ceil_div(problem.sequences.q_rows, tokens * cluster);
  return {.items = packs * runs,
          .tokens = tokens,
          .packs_per_batch = core::Divisor(heads.packs(heads.exact_log2)),
          .order = {packs, runs, band_packs(problem, heads.packs_per_kv_head(heads.exact_log2), l2_bytes)}};
}

/// The blocks for each pack, if a mirrored grid pays, and else 0.
int mirrored_blocks(const Problem& problem, const Heads& heads, int cluster, int sms) {
  const Sequences& s = problem.sequences;
  const int runs = ceil_div(s.q_rows, core::warpgroup_rows >> heads.exact_log2);
  const int most = sms / cluster / (problem.batch() * heads.packs(heads.exact_log2)) * cluster;
  if (runs == 1) return 0;
  if (most >= runs) return round_up(runs, cluster);
  // An early run must see no tile that a late one doesn't.
  return 2 * most >= runs && s.right < open_side && s.left == open_side ? most : 0;
}

Grid mirrored_grid(const Problem& problem, const Heads& heads, int blocks, int cluster) {
  const int packs = problem.batch() * heads.packs(heads.exact_log2);
  const int tokens = core::warpgroup_rows >> heads.exact_log2;
  return {.items = packs * blocks / cluster,
          .tokens = tokens,
          .mirrored_runs = ceil_div(problem.sequences.q_rows, tokens),
          .mirrored_blocks = blocks,
          .packs_per_batch = core::Divisor(heads.packs(heads.exact_log2)),
          .order = {packs, blocks / cluster, packs}};
}

/// A decode step is bound by memory, so it fetches as much ahead as leaves its loads' way clear. Any other call only
/// saves its first wait, and can't tell where that is before a planner has run.
int early_tiles_for(const Route& route) {
  if (route.config.decodes()) return route.config.wide() && !route.has_planner ? 1 : 2;
  return route.has_planner ? 0 : 1;
}

/// Converting FP8 takes two warps to keep up, but so does copying rows from pages that hold no whole boxes.
int loader_warps_for(const Problem& problem, const Config& config) {
  const bool whole_boxes = !problem.pages.table || problem.pages.size.value() % Config::box_rows == 0;
  return !config.paged || config.widens() || (config.converts_v() && whole_boxes) ? 1 : 2;
}

void add_sm100_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch) {
  using enum DType;
  const bool fused = arch.fused_row_max;
  // q, k, v, out, softcap, fused_row_max, qk_dim, v_dim
  kernels.push_back(kernel_of(Sm100Config{bf16, bf16, bf16, bf16, false, fused, 128, 128}));
  kernels.push_back(kernel_of(Sm100Config{e4m3, e4m3, e5m2, e4m3, false, fused, 128, 128}));
  kernels.push_back(kernel_of(Sm100Config{e4m3, e5m2, bf16, bf16, false, fused, 96, 128}));
  kernels.push_back(kernel_of(Sm100Config{f16, f16, f16, f32, true, fused, 64, 64}));
  kernels.push_back(kernel_of(QueueConfig{}));
  kernels.push_back(kernel_of(CombineConfig{bf16, false, 128}));
}

}  // namespace

Config config_for(const Problem& problem, bool reads_once) {
  const auto qk_dim = static_cast<int>(round_up<i64>(problem.q.shape[3], 32));
  const int least_v_dim = is_fp8(problem.q.dtype) && qk_dim > 128 ? 128 : 64;
  return {.q = problem.q.dtype,
          .k = problem.k.dtype,
          .v = problem.v.dtype,
          .out = problem.out.dtype,
          .lse = problem.has_lse,
          .softcap = problem.softcap != 0,
          .head_scales = has_head_scales(problem),
          // To transpose an FP8 V beforehand pays only where many blocks then read it.
          .paged = problem.pages.table || (is_fp8(problem.v.dtype) && (reads_once || !is_fp8(problem.q.dtype))),
          .consumers = queue_consumers,
          .qk_dim = static_cast<u16>(qk_dim),
          .v_dim = static_cast<u16>(std::max<u64>(std::bit_ceil<u64>(problem.v.shape[3]), least_v_dim))};
}

bool has_room_for_three(const Config& config) {
  return !config.decodes() && !config.paged && !config.wide() && (config.fp8() || config.v_dim == 64);
}

Kernel kernel_of(const Config& c) {
  return {.name = concat("attention_", c.q, "_", c.k, "_", c.v, "_to_", c.out, "_d", c.qk_dim, "_", c.v_dim,
                         c.paged ? "_paged" : "",
                         c.consumers == 3   ? "_192_rows"
                         : c.consumers == 1 ? "_64_rows"
                                            : "",
                         c.softcap ? "_softcap" : "", c.head_scales ? "_head_scales" : "", c.lse ? "_lse" : ""),
          .header = "ops/attention/sm90/attention.cuh",
          .expression = concat("samebits::ops::attention::attention_sm90<samebits::ops::attention::Config{",
                               "samebits::DType::", c.q, ", samebits::DType::", c.k, ", samebits::DType::", c.v,
                               ", samebits::DType::", c.out, ", ", c.lse, ", ", c.softcap, ", ", c.head_scales, ", ",
                               c.paged, ", ", c.consumers, ", ", c.qk_dim, ", ", c.v_dim, "}>")};
}

Sm100Config sm100_config_for(const Problem& problem, const runtime::Architecture& arch) {
  const Config c = config_for(problem, false);
  if (problem.pages.table) runtime::require_wgmma(arch, "attention over a paged cache (page_table is given)");
  if (c.wide()) {
    runtime::require_wgmma(arch, concat("attention with a head dimension over ", Sm100Config::max_dim, " (q has ",
                                        problem.q.shape[3], " and v has ", problem.v.shape[3], ')'));
  }
  if (c.widens()) {
    runtime::require_wgmma(arch,
                           concat("attention with a 16-bit q over an FP8 cache (q is ", c.q, " and k is ", c.k, ')'));
  }
  const auto& stored = problem.block_scaled;
  return {stored ? stored->q.dtype : c.q,
          stored ? stored->k.dtype : c.k,
          c.v,
          c.out,
          c.softcap,
          arch.fused_row_max,
          c.qk_dim,
          c.v_dim};
}

Kernel kernel_of(const Sm100Config& c) {
  return {
      .name = concat("attention_sm100_", c.block_scaled() ? "mx_" : "", c.q, "_", c.k, "_", c.v, "_to_", c.out, "_d",
                     c.qk_dim, "_", c.v_dim, c.softcap ? "_softcap" : "", c.fused_row_max ? "_fused_max" : ""),
      .header = "ops/attention/sm100/attention.cuh",
      .expression = concat("samebits::ops::attention::attention_sm100<samebits::ops::attention::Sm100Config{",
                           "samebits::DType::", c.q, ", samebits::DType::", c.k, ", samebits::DType::", c.v,
                           ", samebits::DType::", c.out, ", ", c.softcap, ", ", c.fused_row_max, ", ", c.qk_dim, ", ",
                           c.v_dim, "}>")};
}

Kernel kernel_of(const TransposeConfig& c) {
  return {.name = concat("transpose_v_d", c.v_dim),
          .header = "ops/attention/sm90/transpose.cuh",
          .expression = concat("samebits::ops::attention::transpose_v<samebits::ops::attention::TransposeConfig{",
                               c.v_dim, "}>")};
}

Kernel kernel_of(const QueueConfig& c) {
  return {.name = "plan_attention_queue",
          .header = "ops/attention/common/queue.cuh",
          .expression =
              concat("samebits::ops::attention::plan_queue<samebits::ops::attention::QueueConfig{", c.threads, "}>")};
}

Kernel kernel_of(const CombineConfig& c) {
  return {.name = concat("combine_attention_", c.fp8 ? "fp8" : "16_bit", "_to_", c.out, "_d", c.v_dim),
          .header = "ops/attention/common/combine.cuh",
          .expression = concat("samebits::ops::attention::combine<samebits::ops::attention::CombineConfig{",
                               "samebits::DType::", c.out, ", ", c.fp8, ", ", c.v_dim, "}>")};
}

Route route(const Problem& problem, const AttentionTuning& tuning) {
  const Sequences& s = problem.sequences;
  const Heads heads = heads_of(problem);
  const bool queued = tuning.split == 2 || needs_queue(problem, heads);
  const bool decoding = decodes(problem, heads);
  Config config = config_for(problem, queued || decoding || transposes_in_place(problem, heads, tuning));
  if (decoding) config.consumers = 1;
  const int segments = max_segments(s);

  const i64 rows = problem.q.shape[0] * problem.q.shape[1] * heads.count;
  const i64 slot_bytes = Slots{.v_dim = config.v_dim}.floats() * i64{sizeof(float)};
  const bool spreads = queued && segments > 1 && tuning.split != 1;
  // Each sequence of a packed q may end in a run that is not full.
  const i64 blocks = problem.q.shape[0] * heads.blocks(s.q_rows, heads.exact_log2) +
                     (s.q_offsets ? i64{s.count_with_padding()} * heads.packs(heads.exact_log2) : 0);
  return {.config = config,
          .heads = heads,
          .queued = queued,
          .has_planner = queued && !(config.plans_in_lanes() && fits_lanes(s)),
          .slots = spreads ? static_cast<int>(std::min(rows * segments, max_slot_bytes / slot_bytes)) : 0,
          // A cluster's spare block counts too.
          .max_blocks = static_cast<int>(std::min<i64>(blocks * (spreads  ? segments
                                                                 : queued ? 1
                                                                          : 2),
                                                       i64{max_sms} * config.blocks_per_sm())),
          .folds_away = segments > 1 && !config.folds_in_shared()};
}

Plan plan(const Problem& problem, const Route& route, const AttentionTuning& tuning, const runtime::GpuTraits& gpu) {
  if (tuning.cluster > gpu.sms && !route.queued && !route.config.paged) {
    fail(Error::Kind::value, "attention: tuning.cluster is ", tuning.cluster, ", but the call may use only ", gpu.sms,
         " SM");
  }
  const int sms = std::min(gpu.sms * route.config.blocks_per_sm(), route.max_blocks);
  Config config = route.config;
  Grid grid;
  int cluster = 1;
  if (!route.queued) {
    const Heads& heads = route.heads;
    if (has_room_for_three(config)) {
      config.consumers =
          tuning.query_tile > 0 ? tuning.query_tile / core::warpgroup_rows : consumers_for(problem, heads, sms);
    }
    const int tokens = config.block_rows() >> heads.exact_log2;
    if (!config.paged) cluster = tuning.cluster > 0 ? tuning.cluster : cluster_for(problem, tokens, sms);
    const int blocks = config.consumers == 2 ? mirrored_blocks(problem, heads, cluster, sms) : 0;
    grid = blocks > 0 ? mirrored_grid(problem, heads, blocks, cluster)
                      : grid_of(problem, heads, tokens, cluster, gpu.l2_bytes);
  }
  return {.config = config,
          .grid = grid,
          .early_tiles = early_tiles_for(route),
          .loader_warps = loader_warps_for(problem, config),
          .launch = {.blocks = route.queued ? sms : std::min(grid.items, sms / cluster) * cluster,
                     .threads = config.threads(),
                     .cluster = cluster,
                     // No more blocks than planned may share an SM, not even those of the next kernel.
                     .shared_bytes = std::max(config.shared_bytes(), config.usable_bytes())}};
}

Sm100Plan sm100_plan(const Problem& problem, const Route& route, const runtime::GpuTraits& gpu) {
  const Sm100Config config = sm100_config_for(problem, *gpu.arch);
  const Grid grid =
      route.queued ? Grid{} : grid_of(problem, route.heads, block_rows >> route.heads.exact_log2, 1, gpu.l2_bytes);
  // The route's limit sizes a part of the workspace that this kernel doesn't use, so it needn't keep a larger chip
  // idle.
  const int items = !route.queued ? grid.items : route.max_blocks < max_sms ? route.max_blocks : gpu.sms;
  return {
      .config = config,
      .grid = grid,
      .launch = {.blocks = std::min(items, gpu.sms), .threads = config.threads, .shared_bytes = config.shared_bytes()}};
}

void add_representatives(std::vector<Kernel>& kernels, const runtime::Architecture& arch) {
  if (arch.has_tcgen05()) return add_sm100_representatives(kernels, arch);
  using enum DType;
  constexpr Config configs[] = {
      // q, k, v, out, lse, softcap, head_scales, paged, consumers, qk_dim, v_dim
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 64, 64},
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, false, 2, 256, 256},
      {bf16, bf16, bf16, bf16, false, false, false, true, 2, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, true, 2, 256, 256},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 2, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 2, 256, 256},
      {e4m3, e4m3, e4m3, bf16, false, false, false, true, 2, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, true, 1, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, true, 1, 256, 256},
      {bf16, bf16, bf16, bf16, false, false, false, true, 1, 128, 128},
      {e4m3, e4m3, e4m3, bf16, false, false, false, false, 3, 128, 128},
      {bf16, bf16, bf16, bf16, false, false, false, false, 3, 64, 64},
      {bf16, e4m3, e4m3, bf16, false, false, false, true, 2, 128, 128},
      {f16, f16, f16, f32, true, true, false, false, 2, 192, 128},
      {e5m2, e4m3, e5m2, e4m3, true, false, true, false, 2, 96, 128},
  };
  for (const Config& config : configs) kernels.push_back(kernel_of(config));
  kernels.push_back(kernel_of(TransposeConfig{128}));
  kernels.push_back(kernel_of(QueueConfig{}));
  kernels.push_back(kernel_of(CombineConfig{bf16, false, 128}));
  kernels.push_back(kernel_of(CombineConfig{e4m3, true, 256}));
}

}  // namespace samebits::ops::attention
