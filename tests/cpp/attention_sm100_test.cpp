// Blackwell's attention, from the public call down to its kernels' own source, on an emulated chip.
#include <gmock/gmock.h>

#include "emulator/ptx.h"
#include "emulator/runtime.h"
// The kernels come after what they run on.
#include "ops/attention/common/combine.cuh"
#include "ops/attention/common/queue.cuh"
#include "ops/attention/sm100/attention.cuh"
#include "ops/quantize/gpu/dequantize_blocks.cuh"
#include "samebits/attention.h"
#include "support/host_tensor.h"
#include "support/refusal.h"

namespace samebits {
namespace {

using namespace ops::attention;
using namespace ops::attention::sm100;
using DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2;
using emulated::chip;
using runtime::kernel_of;
using test::HostTensor;
using test::slice;

constexpr Config wide_bf16 = {bf16, bf16, bf16, f32, false, true, 128, 128};
constexpr Config wide_fp8 = {e4m3, e4m3, e5m2, f32, false, true, 96, 128};
constexpr Config capped_f16 = {f16, f16, f16, f16, true, true, 64, 64};
constexpr Config narrow_fp8 = {e5m2, e4m3, e4m3, e4m3, false, true, 32, 64};
constexpr Config mxfp8 = {e4m3, e5m2, bf16, f32, false, true, 96, 128};

constexpr Config on_sm100(Config config) {
  config.fused_row_max = false;
  return config;
}

constexpr Config on_sm107(Config config) {
  config.double_k = true;
  return config;
}

template <Config C>
auto attention_entry() {
  return emulated::entry(C, attention_sm100<C>);
}

constexpr ops::quantize::DequantizeBlocksConfig widen_v = {Format::mxfp8, bf16, e4m3, true};

}  // namespace

std::map<std::string, emulated::Launcher> emulated::kernels = {
    attention_entry<wide_bf16>(),
    attention_entry<wide_fp8>(),
    attention_entry<capped_f16>(),
    attention_entry<narrow_fp8>(),
    attention_entry<mxfp8>(),
    attention_entry<on_sm100(wide_bf16)>(),
    attention_entry<on_sm107(wide_fp8)>(),
    attention_entry<on_sm107(narrow_fp8)>(),
    attention_entry<on_sm107(mxfp8)>(),
    entry(widen_v, ops::quantize::dequantize_blocks<widen_v>),
    entry(QueueConfig{}, attention_plan_queue<QueueConfig{}>),
    entry(CombineConfig{f32, false, 128}, attention_combine<CombineConfig{f32, false, 128}>),
    entry(CombineConfig{f32, true, 128}, attention_combine<CombineConfig{f32, true, 128}>),
};

namespace {

struct Result {
  HostTensor out;
  HostTensor lse;
  float amax = -1;
};

TensorView indices(const std::vector<int>& values) { return {values.data(), DType::i32, {std::ssize(values)}}; }

/// The arguments are host tensors. For an architecture they are only relabelled.
Result attend(std::string_view arch, Operand q, Operand k, Operand v, AttentionOptions options, DType type = f32) {
  Result result = {{type, attention_output(q, k, v).shape}, {f32, attention_lse(q).shape}};
  MutableTensorView out = result.out.output();
  options.lse = result.lse.output();
  options.amax = MutableTensorView(&result.amax, f32, {});
  if (arch == "cpu") {
    attention(q, k, v, out, options);
    return result;
  }
  emulated::to_gpu(q, k, v, out, options.sinks, options.q_offsets, options.kv_offsets, options.q_lens, options.kv_lens,
                   options.q_starts, options.kv_starts, options.kv_positions, options.page_table, options.lse,
                   options.amax);
  chip.traits = {.sms = 2, .l2_bytes = 1 << 20, .arch = &runtime::architecture_named(arch)};
  emulated::Scratch scratch(attention_workspace_bytes(q, k, v, out, options));
  attention(q, k, v, out, options, scratch.execution());
  return result;
}

/// The CPU back end rounds weights at the same points, so the two are far closer than either is to FP64. Its FP8
/// scores keep Hopper's 13 bits, which sends a few weights to the neighbouring E4M3 value.
void expect_close(const Result& actual, const Result& expected, double limit) {
  EXPECT_LT(test::relative_error(actual.out, expected.out.values()), limit);
  EXPECT_THAT(actual.lse.values(), testing::Pointwise(testing::DoubleNear(1e-3), expected.lse.values()));
  EXPECT_NEAR(actual.amax, expected.amax, 0.01 * expected.amax);
}

/// The bytes of the last `count` tokens of one sequence.
std::vector<u8> tail(const HostTensor& tensor, i64 count) {
  return {tensor.bytes.end() - count * std::ssize(tensor.bytes) / tensor.shape[1], tensor.bytes.end()};
}

/// Random MXFP8 scales for blocks along `axis`.
HostTensor scales_of(const HostTensor& tensor, int axis) {
  Dims shape = tensor.shape;
  shape[axis] = ceil_div<i64>(shape[axis], 32);
  HostTensor scales(DType::e8m0, shape);
  std::mt19937 random(scales.size());
  for (u8& code : scales.bytes) code = 125 + random() % 4;
  return scales;
}

void poison(HostTensor& tensor, i64 first_row, i64 rows) {
  const i64 row_bytes = tensor.shape[-1] * tensor.shape[-2] * size_of(tensor.dtype);
  std::fill_n(tensor.bytes.begin() + first_row * row_bytes, rows * row_bytes, 0xFF);
}

/// One sequence of three segments, with two query heads for its KV head.
struct Inputs {
  static constexpr i64 keys = 2100;
  HostTensor q, k, v;
  HostTensor sinks = HostTensor::normal(bf16, {2}, 4, 6);

  explicit Inputs(const Config& c, i64 queries = 70)
      : q(HostTensor::normal(c.q, {1, queries, 2, c.qk_dim - 16}, 1)),
        k(HostTensor::normal(c.k, {1, keys, 1, c.qk_dim - 16}, 2)),
        v(HostTensor::normal(c.v, {1, keys, 1, c.v_dim - 16}, 3, 0.5F)) {}

  [[nodiscard]] Result on(std::string_view arch, const AttentionOptions& options, DType out = f32) const {
    return attend(arch, q.view(), k.view(), v.view(), options, out);
  }
};

class AttentionSm100Types : public testing::TestWithParam<Config> {
 protected:
  const std::string_view arch = GetParam().double_k ? "sm_107a" : "sm_103a";
};

INSTANTIATE_TEST_SUITE_P(, AttentionSm100Types, testing::Values(wide_bf16, wide_fp8, on_sm107(wide_fp8)));

TEST_P(AttentionSm100Types, PrefillIsRightAndDecodeHasItsBits) {
  const Inputs in(GetParam());
  AttentionOptions options = {.causal = true, .sinks = in.sinks.view(), .tuning = {.split = 1}};
  const Result prefill = in.on(arch, options);
  expect_close(prefill, in.on("cpu", options), 2e-3);

  options.tuning.split = 2;
  const Result decode = attend(arch, slice(in.q.view(), 1, 69, 1), in.k.view(), in.v.view(), options);
  EXPECT_EQ(decode.out.bytes, tail(prefill.out, 1));
  EXPECT_EQ(decode.lse.bytes, tail(prefill.lse, 1));
}

TEST_P(AttentionSm100Types, ATrimmedWindowKeepsItsBitsBesideNaN) {
  Inputs in(GetParam());
  AttentionOptions options = {.causal = true, .window = {.left = 200}};
  const Result whole = in.on(arch, options);
  expect_close(whole, in.on("cpu", options), 2e-3);

  poison(in.k, 0, 1850);
  poison(in.v, 0, 1850);
  const std::vector starts = {37};
  const std::vector positions = {1837};
  options.kv_starts = indices(starts);
  options.kv_positions = indices(positions);
  const Result chunk = attend(arch, slice(in.q.view(), 1, 50, 20), slice(in.k.view(), 1, 1800, 300),
                              slice(in.v.view(), 1, 1800, 300), options);
  EXPECT_EQ(chunk.out.bytes, tail(whole.out, 20));
  EXPECT_EQ(chunk.lse.bytes, tail(whole.lse, 20));
}

TEST_P(AttentionSm100Types, PackedSequencesWithPaddedPacksAndEmptyOnes) {
  const Config c = GetParam();
  HostTensor q = HostTensor::normal(c.q, {150, 6, c.qk_dim}, 1);
  HostTensor k = HostTensor::normal(c.k, {500, 2, c.qk_dim}, 2);
  HostTensor v = HostTensor::normal(c.v, {500, 2, c.v_dim}, 3);
  const std::vector q_offsets = {2, 3, 3, 140, 145};
  const std::vector kv_offsets = {0, 290, 300, 500, 500};
  const std::vector kv_lens = {280, 0, 130, 0};
  poison(q, 145, 5);
  for (HostTensor* tensor : {&k, &v}) poison(*tensor, 280, 20);
  const AttentionOptions options = {
      .causal = true, .q_offsets = indices(q_offsets), .kv_offsets = indices(kv_offsets), .kv_lens = indices(kv_lens)};
  expect_close(attend(arch, q.view(), k.view(), v.view(), options),
               attend("cpu", q.view(), k.view(), v.view(), options), is_fp8(c.q) ? 5e-3 : 2e-3);
}

TEST(AttentionSm100, Fp8OnSm107TakesTheFusedMaximumAndHasTheSameBitsWithoutAnLse) {
  const Inputs in(wide_fp8, 64);
  const float scale = 0.75F;
  const auto scaled = [&](const TensorView& data) { return Operand(data, {&scale, f32, {}}, Format::fp8_tensor); };
  Operand q = scaled(in.q.view());
  Operand k = scaled(slice(in.k.view(), 1, 0, 300));
  Operand v = scaled(slice(in.v.view(), 1, 0, 300));
  chip.fused_loads = 0;
  const Result with_lse = attend("sm_107a", q, k, v, {});
  EXPECT_GT(chip.fused_loads, 0);
  expect_close(with_lse, attend("cpu", q, k, v, {}), 5e-3);

  HostTensor alone(f32, with_lse.out.shape);
  MutableTensorView out = alone.output();
  emulated::to_gpu(q, k, v, out);
  emulated::Scratch scratch(attention_workspace_bytes(q, k, v, out, {}));
  attention(q, k, v, out, {}, scratch.execution());
  EXPECT_EQ(alone.bytes, with_lse.out.bytes);
}

TEST(AttentionSm100, OnlyUnmaskedTilesTakeTheFusedMaximumAndNoBitChanges) {
  const Inputs in(wide_bf16, 64);
  const auto run = [&](std::string_view arch, i64 keys, float scale) {
    chip.fused_loads = 0;
    Result result = attend(arch, in.q.view(), slice(in.k.view(), 1, 0, keys), slice(in.v.view(), 1, 0, keys),
                           {.causal = true, .scale = scale});
    return std::pair(std::move(result.out.bytes), chip.fused_loads / (core::tmem_lanes * key_tile / 32));
  };
  const auto [fused, fused_tiles] = run("sm_103a", 500, 0.1F);
  EXPECT_EQ(fused_tiles, 3);  // of 4
  EXPECT_EQ(run("sm_107a", 500, 0.1F), std::pair(fused, 3));
  EXPECT_EQ(run("sm_100a", 500, 0.1F), std::pair(fused, 0));
  EXPECT_EQ(run("sm_103a", 100, 0.1F).second, 0);
  EXPECT_EQ(run("sm_103a", 500, -0.1F).second, 0);
}

TEST(AttentionSm100, HeadScalesOfAnySignAndAnFp8Output) {
  const Inputs in(narrow_fp8);
  const float scales[] = {-0.5F, 0, 0.75F};
  const auto scaled = [&](const HostTensor& tensor, int first) {
    return Operand(tensor.view(), {scales + first, f32, {tensor.shape[2]}}, Format::fp8_tensor);
  };
  const AttentionOptions options = {.window = {.left = 150, .right = 40}, .out_scale = 16.0F, .tuning = {.split = 1}};
  for (const int first : {0, 1}) {
    expect_close(attend("sm_103a", scaled(in.q, first), scaled(in.k, 2), scaled(in.v, 0), options, e4m3),
                 attend("cpu", scaled(in.q, first), scaled(in.k, 2), scaled(in.v, 0), options, e4m3), 1e-2);
  }
}

TEST(AttentionSm100, Mxfp8IsRightWithScalesThatAllDifferAndDecodeHasItsBits) {
  Inputs in(mxfp8);
  in.v = HostTensor::normal(e4m3, in.v.shape, 3);
  const HostTensor scales[] = {scales_of(in.q, 3), scales_of(in.k, 3), scales_of(in.v, 1)};
  const std::vector starts = {1003};
  const auto run = [&](std::string_view arch, i64 first, int split) {
    const auto rows = [&](const HostTensor& tensor) { return slice(tensor.view(), 1, first, 70 - first); };
    return attend(arch, {rows(in.q), rows(scales[0]), Format::mxfp8}, {in.k.view(), scales[1].view(), Format::mxfp8},
                  {in.v.view(), scales[2].view(), Format::mxfp8, 1},
                  {.causal = true, .kv_starts = indices(starts), .tuning = {.split = split}});
  };
  const Result prefill = run("sm_103a", 0, 1);
  expect_close(prefill, run("cpu", 0, 1), 2e-3);
  EXPECT_EQ(run("sm_103a", 67, 2).out.bytes, tail(prefill.out, 3));
}

TEST(AttentionSm100, EveryShapeFitsBothMemories) {
  for (Config c : {wide_bf16, wide_fp8, mxfp8}) {
    for (c.qk_dim = 32; c.qk_dim <= 128; c.qk_dim += 32) {
      for (c.v_dim = 64; c.v_dim <= 128; c.v_dim += 64) {
        EXPECT_LE(c.shared().bytes, 1024 * c.shared_kib) << kernel_of(c).name;
        EXPECT_LE(c.columns(), core::tmem_columns) << kernel_of(c).name;
      }
    }
  }
}

TEST(AttentionSm100, SoftcapAndUnalignedOutputRows) {
  const Inputs in(capped_f16);
  const TensorView v = slice(in.v.view(), 3, 0, 19);
  const AttentionOptions options = {
      .window = {.left = 0, .right = 300}, .align = Align::top_left, .softcap = 2.0F, .tuning = {.split = 1}};
  expect_close(attend("sm_103a", in.q.view(), in.k.view(), v, options, f16),
               attend("cpu", in.q.view(), in.k.view(), v, options, f16), 1e-3);
}

/// More items than the mailbox has slots, and more tiles than any ring has stages.
class AttentionSm100Barriers : public testing::TestWithParam<Config> {
 protected:
  void TearDown() override { chip.miscount = nullptr; }

  [[nodiscard]] std::vector<u8> run(unsigned seed, std::string_view arch = "sm_103a") const {
    chip.random.seed(seed);
    const auto operand = [&](const HostTensor& data, const HostTensor& scales) {
      return c.block_scaled() ? Operand(data.view(), scales.view(), Format::mxfp8) : Operand(data.view());
    };
    const Operand values = c.block_scaled() ? Operand(v.view(), v_scales.view(), Format::mxfp8, 1) : v.view();
    const AttentionOptions options = {.q_offsets = indices(offsets), .kv_lens = indices(lengths)};
    return attend(arch, operand(q, q_scales), operand(k, k_scales), values, options, c.out).out.bytes;
  }

  const Config c = GetParam();
  const std::vector<int> offsets = {0, 128, 256, 257, 258, 259, 260, 261};
  const std::vector<int> lengths = {600, 300, 0, 1, 0, 129, 0};
  const HostTensor q = HostTensor::normal(c.q, {261, 1, c.qk_dim}, 1);
  const HostTensor k = HostTensor::normal(c.k, {7, 640, 1, c.qk_dim}, 2);
  const HostTensor v = HostTensor::normal(c.block_scaled() ? e4m3 : c.v, {7, 640, 1, c.v_dim - 48}, 3);
  const HostTensor q_scales = scales_of(q, 2);
  const HostTensor k_scales = scales_of(k, 3);
  const HostTensor v_scales = scales_of(v, 1);
};

INSTANTIATE_TEST_SUITE_P(, AttentionSm100Barriers, testing::Values(narrow_fp8, wide_bf16, mxfp8));

// The emulated tensor core adds in the order of K, so the depth of an MMA changes no bit there.
TEST_P(AttentionSm100Barriers, EveryInterleavingEndsWithTheSameBitsOnAnotherTarget) {
  const std::vector<u8> first = run(0);
  const std::string_view other = is_fp8(c.q) ? "sm_107a" : "sm_100a";
  for (unsigned seed = 1; seed < 12; ++seed) {
    EXPECT_EQ(run(seed, seed % 2 == 0 ? "sm_103a" : other), first) << "seed " << seed;
  }
}

TEST_P(AttentionSm100Barriers, AWrongCountIsCaught) {
  const std::vector<u8> right = run(0);
  const auto caught = [&](int barrier, int error) {
    chip.miscount = [=](int at, int arrivals) { return at == barrier ? arrivals + error : arrivals; };
    try {
      return run(1) != right || run(2) != right || run(3) != right;
    } catch (const emulated::Fault&) {
      return true;
    }
  };
  // A ring's barriers for "empty" follow its barriers for "full".
  EXPECT_TRUE(caught(c.shared().k_barriers + 8 * c.stages(), +1));
  EXPECT_TRUE(caught(c.shared().scores_barriers + 8 * c.row_stages, -1));
  EXPECT_TRUE(caught(c.shared().weights_barriers, -1));
  EXPECT_TRUE(caught(c.shared().stats_barriers, -1));
  EXPECT_TRUE(caught(c.shared().product_barriers + 8, -1));
  // Without the scale copier's arrival.
  EXPECT_TRUE(!c.block_scaled() || (caught(c.shared().q_barriers, -1) && caught(c.shared().k_barriers, -1)));
}

TEST(AttentionSm100, AnMxfp8CallListsNoKernelToWidenItsKeys) {
  const HostTensor qk(e4m3, {1, 32, 1, 96});
  const HostTensor scales(DType::e8m0, {1, 32, 1, 3});
  const HostTensor v(e4m3, {1, 32, 1, 128});
  HostTensor out(f32, v.shape);
  TensorView k = qk.view();
  k.dtype = e5m2;
  const std::vector<Kernel> listed = attention_kernels(
      {qk.view(), scales.view(), Format::mxfp8}, {k, scales.view(), Format::mxfp8},
      {v.view(), {v.bytes.data(), DType::e8m0, {1, 1, 1, 128}}, Format::mxfp8, 1}, out.output(), {}, "sm_103a");
  EXPECT_THAT(listed, testing::IsSupersetOf(
                          {kernel_of(mxfp8), kernel_of(QueueConfig{}), kernel_of(CombineConfig{f32, false, 128})}));
  EXPECT_THAT(listed, testing::Not(testing::Contains(testing::Field(
                          &Kernel::name, testing::StartsWith("dequantize_blocks_format.mxfp8_bf16_e5m2")))));
}

TEST(AttentionSm100, WhatIsNotBuiltIsRefusedByNameBeforeAnyLaunch) {
  const auto refused = [](const char* what) { return test::fails(Error::Kind::unsupported, what, "sm_100a"); };
  const HostTensor narrow(bf16, {1, 32, 1, 64});
  const HostTensor fp8(e4m3, narrow.shape);
  EXPECT_THAT([&] { attend("sm_100a", narrow.view(), fp8.view(), fp8.view(), {}); }, refused("16-bit q over an FP8"));

  const std::vector zero = {0};
  const AttentionOptions paged = {.kv_lens = indices(zero), .page_table = TensorView(zero.data(), DType::i32, {1, 1})};
  EXPECT_THAT([&] { attend("sm_100a", narrow.view(), narrow.view(), narrow.view(), paged); }, refused("page_table"));

  // MXFP8 would launch its dequantization first.
  const HostTensor wide(e4m3, {1, 32, 1, 160});
  const Operand qk(wide.view(), {wide.bytes.data(), DType::e8m0, {1, 32, 1, 5}}, Format::mxfp8);
  const Operand v(wide.view(), {wide.bytes.data(), DType::e8m0, {1, 1, 1, 160}}, Format::mxfp8, 1);
  EXPECT_THAT([&] { attend("sm_100a", qk, qk, v, {}); }, refused("head dimension over 128 (q has 160"));
}

}  // namespace
}  // namespace samebits
