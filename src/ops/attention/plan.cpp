#include "ops/attention/plan.h"

#include <algorithm>
#include <bit>

#include "common/fail.h"
#include "ops/tma_views.h"

namespace samebits::ops::attention {
namespace {

/// A warp's 16 rows must hold whole tokens, so a pack is a power of 2 up to 16.
int pack_log2_for(int heads_per_kv_head) { return std::min(std::countr_zero(static_cast<u32>(heads_per_kv_head)), 4); }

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

}  // namespace

Config config_for(const Problem& problem) {
  return {.q = problem.q.dtype,
          .k = problem.k.dtype,
          .v = problem.v.dtype,
          .out = problem.out.dtype,
          .lse = problem.has_lse,
          .tma_store = tma_can_store(problem.out),
          .head_dim = static_cast<u16>(std::max(problem.q.shape[3], problem.v.shape[3]) <= 64 ? 64 : 128)};
}

Kernel kernel_of(const Config& c) {
  return {.name = concat("attention_", c.q, "_", c.k, "_", c.v, "_to_", c.out, "_d", c.head_dim, c.lse ? "_lse" : "",
                         c.tma_store ? "" : "_unaligned"),
          .header = "ops/attention/sm90.cuh",
          .expression = concat("samebits::ops::attention::attention_sm90<samebits::ops::attention::Config{",
                               "samebits::DType::", c.q, ", samebits::DType::", c.k, ", samebits::DType::", c.v,
                               ", samebits::DType::", c.out, ", ", c.lse, ", ", c.tma_store, ", ", c.head_dim, "}>")};
}

Kernel kernel_of(const TransposeConfig& c) {
  return {.name = concat("transpose_v_d", c.head_dim),
          .header = "ops/attention/transpose.cuh",
          .expression = concat("samebits::ops::attention::transpose_v<samebits::ops::attention::TransposeConfig{",
                               c.head_dim, "}>")};
}

Plan plan(const Problem& problem, const AttentionTuning& tuning, const runtime::GpuTraits& gpu) {
  if (tuning.cluster < 0 || tuning.cluster > std::min(gpu.sms, 2)) {
    fail(Error::Kind::value, "attention: tuning.cluster is ", tuning.cluster,
         ", but it must be 1 or 2, and at most the ", gpu.sms, " SMs that the call may use");
  }
  const int group = problem.heads() / problem.kv_heads();
  const int pack_log2 = pack_log2_for(group);
  const int block_tokens = Config::block_rows >> pack_log2;
  const int cluster = tuning.cluster > 0 ? tuning.cluster : cluster_for(problem, block_tokens, gpu.sms);
  const int packs = problem.batch() * (problem.heads() >> pack_log2);
  const int runs = ceil_div(problem.sequences.q_rows, block_tokens * cluster);

  const Schedule schedule = {.items = packs * runs,
                             .pack_log2 = pack_log2,
                             .packs_per_batch = core::Divisor(problem.heads() >> pack_log2),
                             .heads_per_kv_head = core::Divisor(group),
                             .order = {packs, runs, band_packs(problem, group >> pack_log2, gpu.l2_bytes)}};
  const Config config = config_for(problem);
  return {.config = config,
          .schedule = schedule,
          .launch = {.blocks = std::min(schedule.items, gpu.sms / cluster) * cluster,
                     .threads = Config::threads,
                     .cluster = cluster,
                     .shared_bytes = config.shared_bytes()}};
}

}  // namespace samebits::ops::attention
