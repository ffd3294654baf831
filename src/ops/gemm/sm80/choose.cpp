#include "ops/gemm/sm80/choose.h"

#include <algorithm>

namespace samebits::ops::gemm::sm80 {
namespace {

/// What an SM does in a clock. No number here is fitted to any times: they are rounded from published figures.
struct Rates {
  float products;
  float l2_bytes;  // while all SMs ask
  float shared_bytes = 128;
  float widened_values = 16;
};

constexpr Rates large_sm = {.products = 1024, .l2_bytes = 32};  // an A100's
constexpr Rates small_sm = {.products = 512, .l2_bytes = 16};   // an L40S's

// Latencies, in clocks.
constexpr float step_latency = 32;      // of a product, which the next step's must wait for
constexpr float stage_latency = 100;    // from the barrier to the first product
constexpr float memory_latency = 1000;  // of a load while DRAM is busy
constexpr float tile_latency = 2000;    // from a block's start to its first product

/// Estimated SM clocks. DRAM's bandwidth is left out, since every tile needs as much of it.
float cost(const Problem& p, const Config& c, const runtime::GpuTraits& gpu) {
  constexpr float step = mma_side;
  const Choice choice(p, c.gemm, {}, gpu.sms);
  const Shape shape = c.shape();
  const Rates& rates = c.on_large_sm() ? large_sm : small_sm;
  const auto step_bytes = [](DType type) {
    return step * static_cast<float>(size_of(type)) / static_cast<float>(values_in(type));
  };
  const auto m = static_cast<float>(shape.m);
  const auto n = static_cast<float>(shape.n);
  const float tile_rows = static_cast<float>(p.batch() * p.m()) / (choice.matrices * choice.rows);  // on average

  // What one step of one tile takes of each unit.
  const float widened = step * ((c.widens() ? n : 0) + (is_16_bit(c.gemm.a) ? 0 : m));
  const float loaded = tile_rows * step_bytes(c.gemm.a) + n * step_bytes(c.gemm.b);
  const auto read = static_cast<float>(c.multiplying_warps() * (shape.warp_m + shape.warp_n) * core::mma_step_bytes);
  const float busy = slowest(m * n * step / rates.products + widened / rates.widened_values,
                             (loaded + read + 3 * widened) / rates.shared_bytes, loaded / rates.l2_bytes);

  // What it takes at the least: the products form a chain, and only so many steps can be on their way from memory.
  const auto stage_steps = static_cast<float>(c.steps());
  const auto steps_in_flight = stage_steps * static_cast<float>(c.shared().stages - 1);
  const float latency = slowest(step_latency + stage_latency / stage_steps, memory_latency / steps_in_flight);
  const float start_and_stores =
      tile_latency + tile_rows * n * static_cast<float>(size_of(c.gemm.out)) / rates.l2_bytes;

  // An SM's blocks share its units, and hide each other's latencies.
  const i64 whole_steps = (c.gemm.groups_cut_k() ? p.k() / p.groups.count : p.k()) / mma_side;
  const auto steps = static_cast<float>(whole_steps + 1);
  const auto rounds = static_cast<float>(ceil_div<i64>(choice.waves, resident_blocks(c, *gpu.arch)));
  return steps * slowest(static_cast<float>(choice.waves) * busy, rounds * latency) + rounds * start_and_stores;
}

/// Whether the operands' rows, as they are loaded, are whole multiples of 16 bytes.
bool has_whole_chunks(const Problem& problem, const gemm::Config& features) {
  const auto whole = [](const View4& view, bool transposed) {
    return view.shape[transposed ? 2 : 3] * size_of(view.dtype) % 16 == 0;
  };
  return whole(problem.a.elements, features.a_transposed()) && whole(problem.b.elements, features.b_transposed);
}

void check_no_clusters(const GemmTuning& tuning) {
  const Block cluster = {tuning.cluster_m, tuning.cluster_n};
  const Block fallback = {tuning.fallback_m, tuning.fallback_n};
  if (given(fallback)) {
    refuse("tuning has a fallback of ", text_of(fallback),
           ", but the portable kernels have no clusters; leave fallback_m and fallback_n at 0");
  }
  if (given(cluster) && (cluster.m != 1 || cluster.n != 1)) {
    refuse("tuning asks for clusters of ", text_of(cluster),
           ", but the portable kernels have no clusters; leave cluster_m and cluster_n at 0");
  }
}

}  // namespace

gemm::Config portable_features(const Problem& problem, const Architecture& arch) {
  gemm::Config features = features_of(problem, arch);
  if (features.b_blocks == Format::fp8_128x128) features.b_blocks = Format::fp8_1x128;
  features.queued = false;
  features.aligned = features.aligned && has_whole_chunks(problem, features);
  features.shared_kib = shared_kib_on(arch);
  return features;
}

Blocks blocks(const gemm::Config& features) {
  const bool widens = Config{features}.widens();
  // A tile holds whole blocks of a quantized output.
  const int least_columns = std::max(mma_side, block_length(features.out_format));
  Blocks result;
  for (const Shape& shape : widens ? std::span<const Shape>(widening_shapes) : direct_shapes) {
    const int columns = with_block(features, {shape.m, shape.n}).out_columns();
    if (columns < least_columns) continue;
    // Such a tile widens more for each product than a square one, so it is only for outputs that need its width.
    if (widens && shape.n > 128 && columns > least_columns) continue;
    // Rows of a transposed tile are at least two sectors long.
    if ((features.a_transposed() && shape.m < 32) || (features.b_transposed && columns < 32)) continue;
    result.all[result.count++] = {shape.m, shape.n};
  }
  return result;
}

int resident_blocks(const Config& config, const Architecture& arch) {
  // The driver keeps 1 KiB for each block.
  return std::min((arch.shared_kib + 1) / (ceil_div(config.shared().bytes, 1024) + 1), config.blocks_per_sm());
}

Config choose(const Problem& problem, const gemm::Config& features, const runtime::GpuTraits& gpu) {
  check_no_clusters(problem.tuning);
  const Blocks possible = blocks(features);
  const Block wanted = {problem.tuning.block_m, problem.tuning.block_n};
  Config best = {};
  float least = HUGE_VALF;
  for (const Block block : given(wanted) ? only(possible.span(), wanted, "block") : possible.span()) {
    const Config config = {with_block(features, block)};
    if (const float clocks = cost(problem, config, gpu); clocks < least) {
      best = config;
      least = clocks;
    }
  }
  return best;
}

}  // namespace samebits::ops::gemm::sm80
