// What the planners of all architectures share: the rules for a `GemmTuning`, and the order of the items.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>

#include "samebits/text.h"
#include "ops/gemm/sm90/cost.h"
#include "ops/gemm/sm90/choose.h"

namespace samebits::ops::gemm {

inline constexpr Block all_clusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

template <class... Words>
[[noreturn]] void refuse(const Words&... words) {
  fail(Error::Kind::value, "gemm: ", words...);
}

inline std::string text_of(Block shape) { return concat(shape.m, "x", shape.n); }

inline bool given(Block shape) { return shape.m != 0 || shape.n != 0; }

/// The one of `shapes` that the caller asks for.
inline std::span<const Block> only(std::span<const Block> shapes, Block wanted, const char* name) {
  const auto found = std::ranges::find_if(shapes, [&](Block s) { return s.m == wanted.m && s.n == wanted.n; });
  if (found != shapes.end()) return {found, 1};
  std::string listed;
  for (const Block shape : shapes) listed += concat(listed.empty() ? "" : ", ", text_of(shape));
  refuse("tuning.", name, "_m x ", name, "_n is ", text_of(wanted), ", but for these operands it must be one of ",
         listed);
}

inline void check_cluster_fits(Block cluster, int sms) {
  if (cluster.m * cluster.n > sms)
    refuse("tuning asks for clusters of ", cluster.m * cluster.n, " SMs, but max_sms is ", sms);
}

inline std::optional<ClusterShape> asked_fallback(const GemmTuning& tuning) {
  const Block wanted = {tuning.fallback_m, tuning.fallback_n};
  if (!given(wanted)) return std::nullopt;
  const Block shape = only(all_clusters, wanted, "fallback").front();
  const Block preferred = {tuning.cluster_m, tuning.cluster_n};
  if (!given(preferred))
    refuse("tuning has a fallback of ", text_of(shape), ", so it needs cluster_m and cluster_n too");
  if (preferred.m % shape.m != 0 || preferred.n % shape.n != 0 || shape.m * shape.n == preferred.m * preferred.n) {
    refuse("tuning has clusters of ", text_of(preferred), " and a fallback of ", text_of(shape),
           "; the fallback must be smaller and divide the cluster along both M and N, so that it can do a cluster's "
           "tiles in turns");
  }
  return ClusterShape{shape.m, shape.n};
}

/// `clusters` counts those of the preferred shape.
inline Schedule schedule_of(const Problem& problem, const Choice& choice, int clusters, const Fleet& fallback) {
  if (choice.items > max_extent) {
    refuse("out has ", choice.items, " tiles, but a call may have at most ", max_extent);
  }
  const ClusterShape cluster = choice.cluster;
  const int height = choice.config.block_m * cluster.m;
  const int rows = ceil_div(static_cast<int>(problem.m()), height);
  // The tiles in flight read the least when they form a square, which for a full chip is about this tall.
  const int band_rows = 2048 / height;
  Schedule schedule = {.preferred = {.shape = cluster, .parts = {}, .clusters = clusters},
                       .fallback = fallback,
                       .items = static_cast<int>(problem.grouped() ? max_extent : choice.items),
                       .rows = static_cast<int>(problem.m()),
                       .band_rows = band_rows,
                       .columns = core::Divisor(choice.columns),
                       .items_per_matrix = core::Divisor(rows * choice.columns),
                       .inner_batch = core::Divisor(static_cast<int>(problem.out.shape[1])),
                       .order = {rows, choice.columns, band_rows}};
  schedule.deal();
  return schedule;
}

/// A `Config` as part of a kernel's name, and as C++.
std::string name_of(const Config& config);
std::string expression_of(const Config& config);

}  // namespace samebits::ops::gemm
