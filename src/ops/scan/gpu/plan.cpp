#include "runtime/gpu.h"

#include <cstdlib>

#include "samebits/text.h"
#include "ops/kernels.h"
#include "ops/scan/problem.h"

namespace samebits::ops::scan {
namespace {

constexpr const char* header = "ops/scan/gpu/scan.cuh";
constexpr const char* scope = "samebits::ops::scan::";

std::string name_of(const Arithmetic& a) { return concat("scan_", samebits::name_of(a.op), '_', a.x, '_', a.out); }

std::string expression_of(const Arithmetic& a) {
  return concat("{samebits::DType::", a.x, ", samebits::DType::", a.out,
                ", samebits::ScanOp::", samebits::name_of(a.op), '}');
}

Config config_of(const Problem& problem, Tiling tiling) {
  return {problem.arithmetic, tiling, problem.params.layout.along.stride[in_x] < 0, problem.keyed};
}

/// Tiles along an outer axis waste most of each sector, but a long row among few neighbours would waste most lanes.
bool goes_by_columns(const Problem& problem) {
  const Layout& layout = problem.params.layout;
  if (problem.keyed || problem.segmented || layout.rows == 1) return false;
  const bool outer = std::abs(layout.across[0].stride[in_out]) < std::abs(layout.along.stride[in_out]);
  return outer && layout.across[0].extent >= 4 && (layout.rows >= 8 || layout.length() <= bundle_length);
}

/// Cutting rows into stretches reads `x` twice, so it pays only where whole rows would leave most SMs idle.
ColumnsParams plan_columns(const Problem& problem, void* workspace) {
  constexpr int enough_bands = 48;
  constexpr int wanted_tasks = 256;
  const Layout& layout = problem.params.layout;
  ColumnsParams plan = {.scan = problem.params,
                        .bundles = static_cast<int>(ceil_div<i64>(layout.length(), bundle_length))};
  while (plan.team < inner_radix && i64{plan.team} * run_length < layout.length()) plan.team *= 2;
  plan.bands = static_cast<u32>(ceil_div<i64>(layout.rows, columns_threads / plan.team));
  const bool whole = plan.bands >= enough_bands || plan.bundles <= 2;
  plan.stretch = whole ? plan.bundles : ceil_div(plan.bundles, wanted_tasks / static_cast<int>(plan.bands));
  plan.tasks = plan.bands * ceil_div(plan.bundles, plan.stretch);
  plan.totals = workspace;
  return plan;
}

Board board_of(const Problem& problem, void* workspace) {
  return {workspace, problem.elements(), words_of(config_of(problem, Tiling::chained).shared().value_size)};
}

}  // namespace

Kernel kernel_of(const Config& config) {
  constexpr const char* tilings[] = {"packed", "cluster", "chained", "segments"};
  const char* tiling = tilings[static_cast<int>(config.tiling)];
  return {.name = concat(name_of(config.arithmetic), '_', tiling, config.backward ? "_backward" : "",
                         config.keyed ? "_keyed" : ""),
          .header = header,
          .expression = concat(scope, "scan_tiles<", scope, "Config{", expression_of(config.arithmetic), ", ", scope,
                               "Tiling::", tiling, ", ", config.backward, ", ", config.keyed, "}>")};
}

Kernel kernel_of(const PrepareConfig& config) {
  return {.name = config.segments ? "scan_prepare_segments" : "scan_prepare",
          .header = header,
          .expression = concat(scope, "prepare<", config.segments, '>')};
}

Kernel kernel_of(const ColumnsConfig& config) {
  return {.name = name_of(config.arithmetic) + (config.totals_only ? "_columns_totals" : "_columns"),
          .header = "ops/scan/gpu/columns.cuh",
          .expression = concat(scope, "scan_columns<", scope, "ColumnsConfig{", expression_of(config.arithmetic), ", ",
                               config.totals_only, "}>")};
}

std::size_t gpu_workspace_bytes(const Problem& problem) {
  const i64 length = problem.params.layout.length();
  if (problem.elements() == 0) return 0;
  if (goes_by_columns(problem)) {
    const ColumnsParams plan = plan_columns(problem, nullptr);
    const int size = size_of(accumulator_of(problem.arithmetic.out));
    return plan.tasks > plan.bands ? plan.bundles * problem.params.layout.rows * size : 0;
  }
  if (!problem.segmented && length <= piece_length) return 0;
  return board_of(problem, nullptr).bytes(problem.segmented ? ceil_div<i64>(length, window_length) + 1 : 0);
}

std::vector<Kernel> gpu_kernels(const Problem& problem) {
  std::vector<Kernel> kernels = {kernel_of(PrepareConfig{problem.segmented})};
  for (const Tiling tiling : {Tiling::packed, Tiling::cluster, Tiling::chained, Tiling::segments}) {
    if (problem.segmented == (tiling == Tiling::segments)) kernels.push_back(kernel_of(config_of(problem, tiling)));
  }
  if (problem.keyed || problem.segmented) return kernels;
  for (const bool totals : {false, true}) kernels.push_back(kernel_of(ColumnsConfig{problem.arithmetic, totals}));
  return kernels;
}

void add_representatives(std::vector<Kernel>& kernels) {
  using D = DType;
  constexpr Arithmetic sum = {D::f32, D::f32, ScanOp::sum};
  constexpr Config configs[] = {
      {sum, Tiling::chained},
      {sum, Tiling::packed},
      {sum, Tiling::segments},
      {{D::bf16, D::f16, ScanOp::logsumexp}, Tiling::cluster, true},
      {{D::f64, D::f64, ScanOp::prod}, Tiling::chained},
      {{D::uint8, D::i32, ScanOp::max}, Tiling::chained, false, true},
  };
  for (const Config& config : configs) kernels.push_back(kernel_of(config));
  for (const bool totals : {false, true}) kernels.push_back(kernel_of(ColumnsConfig{sum, totals}));
  for (const bool segments : {false, true}) kernels.push_back(kernel_of(PrepareConfig{segments}));
}

void run_gpu(const Problem& problem, int gpu_index, const Execution& execution) {
  const runtime::Gpu gpu(gpu_index, execution.stream);
  const int sms = gpu.traits().limited_to(execution.max_sms).sms;
  // Only one block for each SM holds a kernel to some of them.
  const int most_blocks = sms < gpu.traits().sms ? sms : 1 << 30;
  const auto grid = [&](i64 wanted) { return static_cast<int>(lesser<i64>(wanted, most_blocks)); };
  if (goes_by_columns(problem)) {
    const ColumnsParams plan = plan_columns(problem, execution.workspace.data);
    const runtime::LaunchShape shape = {.blocks = grid(plan.tasks), .threads = columns_threads};
    const runtime::Function function = gpu.function(ColumnsConfig{problem.arithmetic});
    if (plan.tasks > plan.bands) gpu.launch(gpu.function(ColumnsConfig{problem.arithmetic, true}), shape, &plan);
    gpu.launch(function, shape, &plan);
    return;
  }

  Params params = problem.params;
  const Tiling tiling = problem.segmented ? Tiling::segments : tiling_for(params.layout, most_blocks);
  const Config config = config_of(problem, tiling);
  const runtime::Function function = gpu.function(config);
  if (takes_tickets(tiling)) params.board = board_of(problem, execution.workspace.data);
  params.tile(tiling, sms);
  runtime::LaunchShape shape = {.blocks = grid(params.tiles),
                                .threads = block_threads,
                                .cluster = tiling == Tiling::cluster ? static_cast<int>(params.row_tiles) : 1,
                                .shared_bytes = config.shared().bytes()};
  if (takes_tickets(tiling)) {
    shape.blocks = lesser(shape.blocks, sms * config.shared().blocks_per_sm());
    gpu.launch(gpu.function(PrepareConfig{problem.segmented}),
               {.blocks = params.prepare_blocks, .threads = prepare_threads}, &params);
  }
  gpu.launch(function, shape, &params);
}

}  // namespace samebits::ops::scan
