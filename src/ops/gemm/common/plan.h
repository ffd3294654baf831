// What the GEMM's GPU back ends share: the rules for a `GemmTuning`, the order of the items, and the operands.
// No choice here or in a back end changes a result's bits.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <span>
#include <string>

#include "ops/backend.h"
#include "ops/gemm/common/config.h"
#include "ops/gemm/problem.h"

namespace samebits::ops::gemm {

// clang-format off
namespace sm80 { extern const Backend<Problem> backend; }
namespace sm90 { extern const Backend<Problem> backend; }
namespace sm100 { extern const Backend<Problem> backend; }
// clang-format on

void plan_product(const Problem& problem, Plan& plan);
/// Products of one `a`, with no batch axes, that don't depend on each other.
void plan_side_by_side(std::span<const Problem> products, Plan& plan);

// These plan them as one launch, unless they return false.
// clang-format off
namespace sm80 { bool plan_merged(std::span<const Problem> products, Plan& plan); }
namespace sm90 { bool plan_merged(std::span<const Problem> products, Plan& plan); }
// clang-format on

/// The one product that they would be with their matrices stacked. It is only for choosing a tile.
Problem stacked(std::span<const Problem> products);

/// The extents along M and N of a tile, in elements, or of a cluster, in tiles.
struct Block {
  int m;
  int n;
};

/// A list that needs no allocation.
struct Blocks {
  std::array<Block, 20> all = {};
  std::size_t count = 0;

  [[nodiscard]] std::span<const Block> span() const { return {all.data(), count}; }
};

/// A tile and a cluster, and what follows from them.
struct Choice {
  /// At most `clusters` can run at once.
  Choice(const Problem& p, const Config& config, ClusterShape cluster, int clusters)
      : config(config),
        cluster(cluster),
        columns(static_cast<int>(ceil_div(p.n(), i64{config.out_columns()} * cluster.n))) {
    const i64 height = i64{config.block_m} * cluster.m;
    const i64 dense_rows = ceil_div(p.m(), height);
    matrices = static_cast<float>(p.batch());
    rows = static_cast<float>(dense_rows);
    items = p.batch() * dense_rows * columns;
    if (p.grouped()) guess_groups(p, height);
    const i64 expected = p.grouped() ? std::lround(matrices * rows) * columns : items;
    waves = ceil_div<i64>(std::max<i64>(expected, 1), clusters);
    workers = static_cast<int>(p.grouped() ? std::min<i64>(items, clusters) : ceil_div(items, waves));
  }

  Config config;
  ClusterShape cluster;
  int columns;     // of items in a matrix
  float matrices;  // of `b` that are read
  float rows;      // of items, for each of them
  i64 items;       // an upper bound, since groups' sizes are on the device
  i64 waves;
  int workers;       // the fewest clusters that finish in as many waves; each then has more power and bandwidth
  float clocks = 0;  // its `cost`, once that is known

 private:
  /// The groups' sizes are on the device. So assume that the rows are routed at random.
  void guess_groups(const Problem& p, i64 height) {
    const auto m = static_cast<float>(p.m());
    const auto groups = static_cast<float>(p.groups.count);
    matrices = groups * (1 - std::exp(-m / groups));
    const auto item_rows = [&](float size) { return std::max(std::ceil(size / static_cast<float>(height)), 1.0F); };
    const float size = m / matrices;
    const float spread = std::sqrt(size * (1 - 1 / groups));
    rows = (item_rows(size - spread) + item_rows(size + spread)) / 2;
    // Each group can end in a short row of items, and so can the rows on either side of them all.
    items = std::min(p.m(), p.m() / height + p.groups.count + 2) * columns;
  }
};

/// Of things that run side by side, the slowest sets the time, but one that comes close adds to it.
inline float slowest(float a, float b, float c = 0) {
  const auto fourth_power = [](double x) { return x * x * x * x; };
  return static_cast<float>(std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b) + fourth_power(c))));
}

inline constexpr Block all_clusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

template <class... Words>
[[noreturn]] void refuse(const Words&... words) {
  fail(Error::Kind::value, "gemm: ", words...);
}

std::string text_of(Block shape);
inline bool given(Block shape) { return shape.m != 0 || shape.n != 0; }
/// Narrows `shapes` to the one that the caller's tuning asks for, or throws.
std::span<const Block> only(std::span<const Block> shapes, Block wanted, const char* name);
void check_cluster_fits(Block cluster, int sms);
std::optional<ClusterShape> asked_fallback(const GemmTuning& tuning);
/// `clusters` counts those of the preferred shape.
Schedule schedule_of(const Problem& problem, const Choice& choice, int clusters, const ClusterSet& fallback);

/// All of the `Config` but its tile.
Config features_of(const Problem& problem, const Architecture& arch);
Config with_block(Config config, Block block);

/// Sets all the parameters that no tile or schedule changes. What the kernel can't read as it lies is copied first.
Loaded set_operands(Params& params, const Problem& problem, const Config& features, Plan& plan);

}  // namespace samebits::ops::gemm
