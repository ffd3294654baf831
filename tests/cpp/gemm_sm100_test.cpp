// Blackwell's GEMM, from the public call down to its kernel's own source, on an emulated chip.
#include <gmock/gmock.h>

#include "emulator/ptx.h"
#include "emulator/runtime.h"
// The kernel comes after what it runs on.
#include "ops/gemm/sm100/gemm.cuh"
#include "ops/gemm/sm100/plan.h"
#include "ops/gemm/sm100/variants.h"
#include "samebits/grouped_gemm.h"
#include "support/host_tensor.h"
#include "support/planning.h"

namespace samebits {

namespace sm100 = ops::gemm::sm100;

/// Blackwell's variants, and then sm_107's form of one for each kind of MMA that differs there.
constexpr auto tested = [] {
  using enum core::MmaKind;
  constexpr std::pair<core::MmaKind, bool> doubled[] = {{f8, true}, {mxf8, false}, {mxf4, false}, {nvf4, true}};
  std::array<sm100::Config, sm100::variants.size() + std::size(doubled)> all = {};
  auto* next = std::ranges::copy(sm100::variants, all.data()).out;
  for (const auto& wanted : doubled) {
    *next = *std::ranges::find(sm100::variants, wanted,
                               [](const sm100::Config& c) { return std::pair(c.mma().kind, c.paired()); });
    next++->double_k = true;
  }
  return all;
}();

std::map<std::string, emulated::Launcher> emulated::kernels = []<std::size_t... I>(std::index_sequence<I...>) {
  return std::map{entry(tested[I], sm100::gemm_sm100<tested[I]>)...};
}(std::make_index_sequence<tested.size()>());

namespace {

using emulated::chip;
using sm100::Barrier;
using test::HostTensor;

/// The tensors of an operand or an output.
struct Tensors {
  Format format;
  HostTensor data;
  std::optional<HostTensor> scale = {};
  std::optional<HostTensor> global_scale = {};

  Tensors(DType type, Format format, const Dims& shape) : format(format), data(type, shape) {
    if (format == Format::plain) return;
    const QuantizeOutput parts = quantize_output(TensorView(nullptr, DType::f32, shape), {.format = format});
    data = {type, parts.data.shape};
    scale.emplace(scale_type(format), parts.scale.shape);
    if (parts.global_scale) global_scale = HostTensor::filled(DType::f32, {}, 0.3F);
  }

  /// The elements and the one-byte scales have so few bits that every sum is exact, however a tensor core rounds.
  void draw(Random& random) {
    for (i64 i = 0; i < data.size(); ++i) {
      if (is_fp4(format)) data.bytes[i] = random(0, 255);
      if (!is_fp4(format)) data.set(i, cpu::widen(DType::e2m1x2, random(0, 15)));
    }
    for (i64 i = 0; scale && i < scale->size(); ++i) {
      if (scale->dtype == DType::e8m0) scale->bytes[i] = random(125, 128);
      if (scale->dtype == DType::e4m3) scale->set(i, static_cast<float>(random(1, 4)) / 2);
      if (scale->dtype == DType::f32) scale->set(i, static_cast<float>(random(100, 999)) / 500);
    }
  }

  [[nodiscard]] Operand operand() const {
    if (!scale) return data.view();
    return {data.view(), scale->view(), format, -1, global_scale ? std::optional(global_scale->view()) : std::nullopt};
  }

  [[nodiscard]] std::vector<u8> bytes() const {
    std::vector<u8> all = data.bytes;
    for (const auto& part : {scale, global_scale}) {
      if (part) all.insert(all.end(), part->bytes.begin(), part->bytes.end());
    }
    return all;
  }
};

/// The preferred shape, and the fallback.
using Mix = std::array<int, 4>;

/// A call with random operands that takes the kernel `config`. Its extents are rounded up to what that needs.
class Call {
 public:
  Call(const sm100::Config& config, Random& random, int batch, int m, int n, int k)
      : c_(config.gemm),
        arch_(&runtime::architecture_named(config.double_k ? "sm_107a" : "sm_100a")),
        shape_(c_.grouped ? Dims{m, columns(n)} : Dims{batch, m, columns(n)}),
        a_(c_.a, format(c_.a_blocks), last_axis(shape_, depth(k))),
        b_(c_.b, format(c_.b_blocks), {c_.grouped ? groups : batch, shape_[-1] * (c_.gated() ? 2 : 1), depth(k)}),
        bias_(HostTensor::normal(DType::bf16, c_.grouped ? Dims{groups, b_.data.shape[1]} : Dims{b_.data.shape[1]}, 1)),
        residual_(HostTensor::normal(c_.residual, c_.has_residual ? shape_ : Dims{0}, 2)),
        has_bias_(random(0, 1) == 1) {
    a_.draw(random);
    b_.draw(random);
    // Half of the groups are empty, and there are rows before the first and after the last.
    for (int group = 0, row = random(0, m / 8); group <= groups; ++group) {
      offsets_.push_back(std::min(row, m));
      if (group % 2 == 1) row += random(0, m / 3);
    }
  }

  [[nodiscard]] std::vector<u8> on_cpu() const { return run(std::nullopt); }

  [[nodiscard]] std::vector<u8> on_chip(Mix mix, GemmScheduler scheduler) const {
    chip.traits = {.sms = 6, .arch = arch_};
    return run(GemmTuning{c_.block_m, c_.block_n, mix[0], mix[1], mix[2], mix[3], scheduler});
  }

  [[nodiscard]] i64 output_bytes() const {
    return Tensors(c_.out, c_.out_format, shape_).data.size() * size_of(c_.out);
  }

 private:
  static constexpr int groups = 8;

  static Dims last_axis(Dims shape, i64 extent) {
    shape[-1] = extent;
    return shape;
  }

  static int in_16_bytes(DType type) { return 16 / size_of(type) * values_in(type); }

  [[nodiscard]] Format format(Format blocks) const { return c_.row_scales ? Format::fp8_row : blocks; }
  [[nodiscard]] int depth(int k) const { return round_up(k, std::max(in_16_bytes(c_.a), in_16_bytes(c_.b))); }
  [[nodiscard]] int columns(int n) const {
    return round_up(n, std::max({in_16_bytes(c_.out), 8, c_.gated() ? block_rows(c_.b_blocks) : 1}));
  }

  [[nodiscard]] std::vector<u8> run(const std::optional<GemmTuning>& tuning) const {
    const Operand a = a_.operand();
    Operand b = b_.operand();
    if (c_.b_transposed) b.data.strides = {b.data.strides[0], 1, b.data.shape[1]};
    Tensors result(c_.out, c_.out_format, last_axis(shape_, shape_[-1] + (c_.aligned ? 0 : 1)));
    MutableTensorView out = result.data.output();
    if (!c_.aligned) --out.shape[-1];

    GemmOptions options = {.alpha = 0.03F, .activation = {c_.activation}, .tuning = tuning.value_or(GemmTuning())};
    if (has_bias_) options.bias = bias_.view();
    if (c_.has_residual) options.residual = residual_.view();
    if (result.scale) {
      options.quantize.emplace().format = c_.out_format;
      options.out_scales = result.scale->output();
      if (ops::gemm::has_given_scale(c_.out_format)) options.quantize->scale = 0.25F;
      if (result.global_scale) options.quantize->global_scale = result.global_scale->output();
    }
    call(a, b, out, options, tuning.has_value());
    return result.bytes();
  }

  void call(Operand a, Operand b, MutableTensorView out, GemmOptions options, bool on_gpu) const {
    RowGroups rows = {{offsets_.data(), DType::i32, {std::ssize(offsets_)}}};
    if (on_gpu) emulated::to_gpu(a, b, out, rows.offsets, options.bias, options.residual, options.out_scales);
    if (on_gpu && options.quantize) emulated::to_gpu(options.quantize->global_scale);
    emulated::Scratch scratch(c_.grouped ? grouped_gemm_workspace_bytes(a, b, rows, out, options)
                                         : gemm_workspace_bytes(a, b, out, options));
    c_.grouped ? grouped_gemm(a, b, rows, out, options, scratch.execution())
               : gemm(a, b, out, options, scratch.execution());
  }

  ops::gemm::Config c_;
  const runtime::Architecture* arch_;
  Dims shape_;
  Tensors a_;
  Tensors b_;
  HostTensor bias_;
  HostTensor residual_;
  bool has_bias_;
  std::vector<int> offsets_;
};

/// Every preferred shape that goes with the kernel, alone and with each fallback.
std::vector<Mix> mixes(const sm100::Config& config) {
  if (config.paired()) return {{2, 1, 0, 0}, {2, 2, 0, 0}, {4, 1, 0, 0}, {4, 1, 2, 1}, {2, 2, 2, 1}};
  return {{1, 1, 0, 0}, {1, 2, 0, 0}, {1, 4, 0, 0}, {1, 2, 1, 1}, {1, 4, 1, 1}, {1, 4, 1, 2}};
}

/// Runs more tiles than there are SMs, with a partial one each way.
void expect_the_cpus_bits(const sm100::Config& config, Random& random, Mix mix, GemmScheduler scheduler) {
  const ops::gemm::Config& c = config.gemm;
  SCOPED_TRACE(kernel_of(config).name + " in " + testing::PrintToString(mix));
  const int batch = config.paired() ? 1 : 2;
  const int m = random(257, 512) / batch;
  const int n = 2 * c.out_columns() + random(1, c.out_columns());
  const Call call(config, random, batch, m, n, random(config.block_k(), 3 * config.block_k()));
  chip.stored_bytes = 0;
  EXPECT_TRUE(call.on_chip(mix, scheduler) == call.on_cpu());
  if (c.aligned && !c.grouped) {
    EXPECT_EQ(chip.stored_bytes, call.output_bytes()) << "a tile is done twice";
  }
}

class GemmSm100 : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, GemmSm100, testing::Range<std::size_t>(0, tested.size()));

TEST_P(GemmSm100, HasTheCpusBits) {
  const sm100::Config config = tested.at(GetParam());
  const std::vector<Mix> all = mixes(config);
  Random random;
  expect_the_cpus_bits(config, random, all[GetParam() / 2 % all.size()], GemmScheduler::fixed);
  expect_the_cpus_bits(config, random, all.back(), GemmScheduler::queue);
  // One tile: with no steps of K, a partial one, and enough to go round the stages twice.
  for (const int k : {0, 1, (2 * config.stages() + 1) * config.block_k()}) {
    if (k == 0 && config.gemm.b_transposed) continue;  // that takes another kernel
    const Call call(config, random, 1, 2, 2, k);
    EXPECT_TRUE(call.on_chip(all.front(), GemmScheduler::queue) == call.on_cpu())
        << kernel_of(config).name << ", " << k;
  }
}

TEST(GemmSm100Barriers, EveryTileIsDoneOnceUnderAnyMixAndScheduler) {
  Random random;
  chip.takeovers = 0;
  // The narrow variants are alone and paired, with transform warps and without.
  for (const sm100::Config& config : sm100::variants) {
    if (config.gemm.block_n > 64) continue;
    for (const Mix mix : mixes(config)) {
      for (const auto how : {GemmScheduler::fixed, GemmScheduler::queue})
        expect_the_cpus_bits(config, random, mix, how);
    }
  }
  EXPECT_GT(chip.takeovers, 40);
}

TEST(GemmSm100Barriers, TheNextGridStartsEarlyButOnlyAfterLaunchControl) {
  Random random;
  const Call call(sm100::variants[0], random, 1, 128, 64 * 10, 64);
  chip.early_starts = chip.takeovers = 0;
  std::ignore = call.on_chip({1, 1, 0, 0}, GemmScheduler::queue);
  EXPECT_EQ(chip.takeovers, 4);
  EXPECT_EQ(chip.early_starts, 6);

  const auto too_early = [] {
    ptx::pdl_wait_and_launch_dependents();
    const u32 reply = ptx::shared_base();
    const u32 barrier = reply + sm100::reply_bytes;
    if (!ptx::elect_one()) return;
    ptx::mbarrier_init(barrier, 1);
    ptx::mbarrier_arrive_expect_tx(barrier, sm100::reply_bytes);
    ptx::clc_try_cancel(reply, barrier);
    ptx::mbarrier_wait(barrier, 0);
  };
  EXPECT_THAT([&] { emulated::run_grid({.threads = 32, .shared_bytes = 32}, too_early); },
              testing::ThrowsMessage<emulated::Fault>(testing::HasSubstr("launch control is at work after")));
}

/// What goes wrong first, within a few seeds, if one kind of barrier is initialized with `count(right_count)`. The
/// kernel has every role, and runs in clusters of 4 and of 2.
std::string fault_with(Barrier planted, int (*count)(int)) {
  constexpr sm100::Config config = *std::ranges::find_if(
      sm100::variants, [](const sm100::Config& c) { return c.paired() && c.transforms() && c.gemm.block_n == 64; });
  Random random;
  const Call call(config, random, 1, 512, 128, 256);
  const std::vector<u8> expected = call.on_cpu();
  chip.miscount = [&](int offset, int right) {
    const int first = config.shared().barriers + 8 * sm100::max_slots * static_cast<int>(planted);
    return first <= offset && offset < first + 8 * sm100::max_slots ? count(right) : right;
  };
  std::string fault;
  for (unsigned seed = 0; seed < 10 && fault.empty(); ++seed) {
    chip.random.seed(seed);
    try {
      if (call.on_chip({2, 2, 2, 1}, GemmScheduler::queue) != expected) fault = "wrong bits";
    } catch (const emulated::Fault& caught) {
      fault = caught.what();
    }
  }
  chip.miscount = nullptr;
  return fault;
}

TEST(GemmSm100Barriers, APlantedCountIsCaught) {
  EXPECT_EQ(fault_with(Barrier::empty, [](int right) { return right; }), "");
  // The count of one cluster shape in the other: the preferred one's hangs, and the fallback's frees a stage early.
  EXPECT_EQ(fault_with(Barrier::empty, [](int) { return 2; }), "deadlock");
  EXPECT_NE(fault_with(Barrier::empty, [](int) { return 1; }), "");
  // A pair's count without its second block.
  EXPECT_NE(fault_with(Barrier::transformed, [](int right) { return right / 2; }), "");
  EXPECT_NE(fault_with(Barrier::tmem_empty, [](int right) { return right / 2; }), "");
  for (int kind = 0; kind < sm100::barrier_kinds; ++kind) {
    EXPECT_NE(fault_with(static_cast<Barrier>(kind), [](int right) { return right + 1; }), "") << kind;
  }
}

}  // namespace
}  // namespace samebits
