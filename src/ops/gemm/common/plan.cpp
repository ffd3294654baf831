#include "ops/gemm/common/plan.h"

#include "ops/repack/repack.h"
#include "ops/tensor_maps.h"

namespace samebits::ops::gemm {
namespace {

/// Whether the kernel reads `b` as it lies, with N dense.
bool reads_b_transposed(const Problem& problem) {
  const View4& b = problem.b.elements;
  return is_16_bit(b.dtype) && problem.k() > 1 && !runtime::tma_can_address(b) &&
         runtime::tma_can_address(transposed(b)) &&
         (!is_gated(problem.activation.kind) || runtime::tma_can_address(transposed(problem.up.elements)));
}

/// The kernel for `tcgen05` does not read `a` as it lies with M dense.
WeightGradient weight_gradient_of(const Problem& problem, const Architecture& arch) {
  if (problem.groups.cut_k) return WeightGradient::grouped;
  const View4& a = problem.a.elements;
  const bool is_one = !runtime::tma_can_address(a) && runtime::tma_can_address(transposed(a)) &&
                      reads_b_transposed(problem) && !problem.grouped() && problem.halves() == 1 &&
                      arch.family != runtime::Family::sm100;
  return is_one ? WeightGradient::dense : WeightGradient::none;
}

bool is_aligned(const Problem& problem) {
  return tma_can_store(problem.out) && (!problem.residual || runtime::tma_can_address(*problem.residual)) &&
         (!problem.preactivation || tma_can_store(*problem.preactivation));
}

/// One-byte scales are copied unless they are dense along K.
BlockScales dense_scales(const Matrices& matrices, i64 k, Plan& plan) {
  const BlockScales& scales = matrices.blocks;
  if (!scales_elements(scales.format) || scales.stride[3] == 1 || k <= block_length(scales.format)) return scales;
  const i64* shape = matrices.elements.shape;
  const View4 strided = {const_cast<void*>(scales.data),
                         DType::uint8,
                         {shape[0], shape[1], shape[2], ceil_div<i64>(k, block_length(scales.format))},
                         {scales.stride[0], scales.stride[1], scales.stride[2], scales.stride[3]}};
  const View4 copy = repack::addressable(strided, plan);
  return {.data = copy.data, .stride = {copy.stride[0], copy.stride[1], copy.stride[2], 1}, .format = scales.format};
}

}  // namespace

Problem stacked(std::span<const Problem> products) {
  Problem all = products[0];
  for (const Problem& product : products.subspan(1)) all.b.elements.shape[2] += product.n();
  return all;
}

std::string text_of(Block shape) { return concat(shape.m, "x", shape.n); }

std::span<const Block> only(std::span<const Block> shapes, Block wanted, const char* name) {
  const auto found = std::ranges::find_if(shapes, [&](Block s) { return s.m == wanted.m && s.n == wanted.n; });
  if (found != shapes.end()) return {found, 1};
  std::string listed;
  for (const Block shape : shapes) listed += concat(listed.empty() ? "" : ", ", text_of(shape));
  refuse("tuning.", name, "_m x ", name, "_n is ", text_of(wanted), ", but for these operands it must be one of ",
         listed);
}

void check_cluster_fits(Block cluster, int sms) {
  if (cluster.m * cluster.n > sms)
    refuse("tuning asks for clusters of ", cluster.m * cluster.n, " SMs, but max_sms is ", sms);
}

std::optional<ClusterShape> asked_fallback(const GemmTuning& tuning) {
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

Schedule schedule_of(const Problem& problem, const Choice& choice, int clusters, const ClusterSet& fallback) {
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
  schedule.assign_shares();
  return schedule;
}

Config features_of(const Problem& problem, const Architecture& arch) {
  const auto by_rows = [](Format blocks) { return scales_partial_sums(blocks) ? Format::fp8_1x128 : blocks; };
  return {.a = problem.a.elements.dtype,
          .b = problem.b.elements.dtype,
          .out = problem.out.dtype,
          .a_blocks = by_rows(problem.a.blocks.format),
          .b_blocks = problem.dequantizes() ? by_rows(problem.b.blocks.format) : problem.b.blocks.format,
          .out_format = problem.out_scales.format,
          .b_transposed = problem.groups.cut_k || reads_b_transposed(problem),
          .aligned = is_aligned(problem),
          .row_scales = problem.a.scales.vary() || problem.b.scales.vary(),
          .grouped = problem.grouped(),
          .queued = problem.groups.count > 0 || problem.tuning.scheduler == GemmScheduler::queue,
          .activation = problem.activation.kind,
          .has_residual = problem.residual.has_value(),
          .residual = problem.residual ? problem.residual->dtype : DType::f32,
          .weight_gradient = weight_gradient_of(problem, arch),
          .keeps = problem.preactivation.has_value(),
          .shared_kib = arch.shared_kib};
}

Config with_block(Config config, Block block) {
  config.block_m = static_cast<u16>(block.m);
  config.block_n = static_cast<u16>(block.n);
  return config;
}

Loaded set_operands(Params& params, const Problem& problem, const Config& features, Plan& plan) {
  params.n = static_cast<int>(problem.n());
  params.k = static_cast<int>(problem.k());
  params.alpha = problem.alpha;
  params.out_view = problem.out;
  params.a_scales = problem.a.scales;
  params.a_blocks = dense_scales(problem.a, problem.k(), plan);
  params.b_columns = {problem.b.scales, dense_scales(problem.b, problem.k(), plan), problem.bias};
  params.up_columns = {problem.up.scales, dense_scales(problem.up, problem.k(), plan), problem.up_bias};
  params.activation = problem.activation;
  if (problem.residual) params.residual = *problem.residual;
  params.out_scales = problem.out_scales;
  params.groups = problem.groups;

  const auto of_b = [&](const View4& view) {
    return repack::addressable(features.b_transposed ? transposed(view) : view, plan);
  };
  const View4& a = problem.a.elements;
  return {repack::addressable(features.a_transposed() ? transposed(a) : a, plan), of_b(problem.b.elements),
          features.gated() ? of_b(problem.up.elements) : View4()};
}

}  // namespace samebits::ops::gemm
