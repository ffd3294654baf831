#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/lanes.h"
#include "ops/attention/problem.h"
#include "ops/attention/row.h"
#include "samebits/attention.h"
#include "samebits/text.h"
#include "support/host_tensor.h"
#include "support/refusal.h"
#include "support/threads.h"

namespace samebits {
namespace {

using DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2;
using test::fails;
using test::HostTensor;
using test::slice;
using enum Error::Kind;

struct Result {
  HostTensor out;
  HostTensor lse;
  float amax = -1;
};

Result attend(const Operand& q, const Operand& k, const Operand& v, AttentionOptions options = {}, DType dtype = f32) {
  Result result = {{dtype, attention_output(q, k, v).shape}, {f32, attention_lse(q).shape}};
  options.lse = result.lse.output();
  options.amax = MutableTensorView(&result.amax, f32, {});
  attention(q, k, v, result.out.output(), options);
  return result;
}

TensorView index(const i64& entry) { return {&entry, DType::i64, {1}}; }

/// The bytes of some rows of a tensor with one sequence.
std::vector<u8> rows_of(const HostTensor& tensor, i64 first, i64 count) {
  const i64 row_bytes = std::ssize(tensor.bytes) / tensor.shape[1];
  return {tensor.bytes.begin() + first * row_bytes, tensor.bytes.begin() + (first + count) * row_bytes};
}

/// One sequence of three segments, with two query heads for each KV head.
class AttentionCpu : public testing::TestWithParam<DType> {
 protected:
  static constexpr i64 queries = 70;
  static constexpr i64 keys = 2100;
  static constexpr i64 heads = 4;
  static constexpr i64 dim = 24;
  static constexpr i64 value_dim = 19;

  /// In FP64, for a causal mask and sinks. Returns the output and the LSE.
  [[nodiscard]] std::pair<std::vector<double>, std::vector<double>> oracle(double scale) const {
    const std::vector<double> qs = q.values();
    const std::vector<double> ks = k.values();
    const std::vector<double> vs = v.values();
    std::vector<double> out(queries * heads * value_dim);
    std::vector<double> lse;
    for (i64 row = 0; row < queries * heads; ++row) {
      double sum = std::exp(double{sinks[row % heads]});
      for (i64 key = 0; key <= row / heads + keys - queries; ++key) {
        const i64 kv_row = key * 2 + row % heads / 2;
        double score = 0;
        for (i64 d = 0; d < dim; ++d) score += qs[row * dim + d] * ks[kv_row * dim + d];
        const double weight = std::exp(scale * score);
        sum += weight;
        for (i64 d = 0; d < value_dim; ++d) out[row * value_dim + d] += weight * vs[kv_row * value_dim + d];
      }
      for (i64 d = 0; d < value_dim; ++d) out[row * value_dim + d] /= sum;
      lse.push_back(std::log(sum));
    }
    return {out, lse};
  }

  HostTensor q = HostTensor::normal(GetParam(), {1, queries, heads, dim}, 1);
  HostTensor k = HostTensor::normal(GetParam(), {1, keys, 2, dim}, 2);
  HostTensor v = HostTensor::normal(GetParam(), {1, keys, 2, value_dim}, 3);
  HostTensor sinks = HostTensor::normal(bf16, {heads}, 4, 6);
};
INSTANTIATE_TEST_SUITE_P(Types, AttentionCpu, testing::Values(bf16, f16, e4m3, e5m2),
                         testing::PrintToStringParamName());

TEST_P(AttentionCpu, MeetsTheAccuracyLimitAtAnySignOfScale) {
  for (const float scale : {0.2F, 0.0F, -0.2F}) {
    const auto [out, lse] = oracle(scale);
    const Result result =
        attend(q.view(), k.view(), v.view(), {.causal = true, .scale = scale, .sinks = sinks.view()}, bf16);
    EXPECT_LT(relative_error(result.out, out), is_fp8(GetParam()) ? 3e-2 : 4e-3) << scale;
    EXPECT_LT(relative_error(result.lse, lse), is_fp8(GetParam()) ? 1e-5 : 1e-6) << scale;  // FP8 scores keep 13 bits
  }
}

TEST_P(AttentionCpu, ChunksAndSingleRowsHaveThePrefillsBits) {
  const AttentionOptions options = {.causal = true, .sinks = sinks.view()};
  const Result whole = attend(q.view(), k.view(), v.view(), options);
  for (const auto& [first, count] : {std::pair{0, 17}, {17, 1}, {18, 1}, {19, 50}, {69, 1}}) {
    const i64 seen = keys - queries + first + count;
    const Result part =
        attend(slice(q.view(), 1, first, count), slice(k.view(), 1, 0, seen), slice(v.view(), 1, 0, seen), options);
    EXPECT_EQ(part.out.bytes, rows_of(whole.out, first, count)) << first;
    EXPECT_EQ(part.lse.bytes, rows_of(whole.lse, first, count)) << first;
  }
}

TEST_P(AttentionCpu, ATrimmedCacheKeepsTheBits) {
  constexpr i64 dropped = 901;
  AttentionOptions options = {.causal = true, .window = {.left = 1100}};
  const Result whole = attend(q.view(), k.view(), v.view(), options);
  const auto trimmed = [&] {
    return attend(q.view(), slice(k.view(), 1, dropped, keys - dropped), slice(v.view(), 1, dropped, keys - dropped),
                  options);
  };
  EXPECT_NE(trimmed().out.bytes, whole.out.bytes);
  options.kv_positions = index(dropped);
  EXPECT_EQ(trimmed().out.bytes, whole.out.bytes);
}

TEST_P(AttentionCpu, NanInPaddingReachesNothing) {
  constexpr i64 start = 5;
  constexpr i64 q_len = 60;
  constexpr i64 kv_len = 1500;
  const Result expected = attend(slice(q.view(), 1, start, q_len), slice(k.view(), 1, start, kv_len),
                                 slice(v.view(), 1, start, kv_len), {.causal = true});
  for (const auto& [tensor, length] : {std::pair{&q, q_len}, {&k, kv_len}, {&v, kv_len}}) {
    for (i64 i = 0; i < tensor->size(); ++i) {
      const i64 row = i / (tensor->shape[2] * tensor->shape[3]);
      if (row < start || row >= start + length) tensor->set(i, NAN);
    }
  }
  const Result padded = attend(q.view(), k.view(), v.view(),
                               {.causal = true,
                                .q_lens = index(q_len),
                                .kv_lens = index(kv_len),
                                .q_starts = index(start),
                                .kv_starts = index(start)});
  EXPECT_EQ(rows_of(padded.out, start, q_len), expected.out.bytes);
  EXPECT_EQ(rows_of(padded.out, 0, start), HostTensor::filled(f32, {start, heads, value_dim}, 0).bytes);
  EXPECT_EQ(rows_of(padded.lse, 0, start), HostTensor::filled(f32, {start, heads}, -HUGE_VALF).bytes);
  EXPECT_EQ(padded.amax, expected.amax);
}

TEST_P(AttentionCpu, NanInAKeyReachesOnlyTheRowsThatSeeIt) {
  const Result clean = attend(q.view(), k.view(), v.view(), {.causal = true});
  k.set(k.size() - 1, NAN);
  v.set(v.size() - 1, NAN);
  const Result result = attend(q.view(), k.view(), v.view(), {.causal = true});
  EXPECT_EQ(rows_of(result.out, 0, queries - 1), rows_of(clean.out, 0, queries - 1));
  EXPECT_TRUE(std::isnan(result.out[result.out.size() - 2]));
  EXPECT_EQ(std::bit_cast<u32>(result.amax), 0x7FFFFFFF);
}

TEST_P(AttentionCpu, IgnoresTheNumberOfThreads) {
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const Result alone = attend(q.view(), k.view(), v.view());
  omp_set_num_threads(5);
  EXPECT_EQ(attend(q.view(), k.view(), v.view()).out.bytes, alone.out.bytes);
  omp_set_num_threads(threads);
}

TEST_P(AttentionCpu, TakesAmaxBeforeTheOutputScale) {
  const Result plain = attend(q.view(), k.view(), v.view());
  const Result scaled = attend(q.view(), k.view(), v.view(), {.out_scale = 100.0F}, e4m3);
  float amax = 0;
  for (i64 i = 0; i < plain.out.size(); ++i) {
    amax = std::max(amax, std::abs(plain.out[i]));
    ASSERT_EQ(scaled.out[i], cpu::round_to(e4m3, plain.out[i] * 100));
  }
  EXPECT_EQ(scaled.amax, amax);
}

TEST_P(AttentionCpu, RowsWithNoKeyGiveZeroAndTheSink) {
  const Result result = attend(q.view(), slice(k.view(), 1, 0, 0), slice(v.view(), 1, 0, 0), {.sinks = sinks.view()});
  EXPECT_EQ(result.out.bytes, HostTensor::filled(f32, result.out.shape, 0).bytes);
  for (i64 i = 0; i < result.lse.size(); ++i) ASSERT_EQ(result.lse[i], sinks[i % heads]);
  EXPECT_EQ(attend(slice(q.view(), 1, 0, 0), k.view(), v.view()).amax, 0);
}

TEST_P(AttentionCpu, ClampsHugeWindowsAndLengths) {
  constexpr i64 huge = std::numeric_limits<i64>::max();
  EXPECT_EQ(attend(q.view(), k.view(), v.view(), {.window = {huge, huge}, .kv_lens = index(huge)}).out.bytes,
            attend(q.view(), k.view(), v.view()).out.bytes);
}

TEST_P(AttentionCpu, PackedQueriesOverPagesHaveTheDenseBitsAtAnyStrideOfTheLse) {
  const Result dense = attend(q.view(), k.view(), v.view(), {.causal = true, .softcap = 2.0F});

  // A pool that runs backwards through the same memory, with a table that undoes that.
  constexpr i64 page = 7;
  constexpr i64 pages = keys / page;
  const auto pool = [&](const HostTensor& x) {
    const i64 d = x.shape[3];
    return TensorView(slice(x.view(), 1, keys - page, page).data, x.dtype, {pages, page, 2, d},
                      {-page * 2 * d, 2 * d, d, 1});
  };
  std::vector<int> ids(pages);
  std::iota(ids.rbegin(), ids.rend(), 0);
  const int offsets[] = {0, 18, queries};
  const i64 lens[] = {keys - queries + 18, keys};

  HostTensor out(f32, {queries, heads, value_dim});
  HostTensor lse(f32, {heads, queries});
  attention(TensorView(q.bytes.data(), q.dtype, {queries, heads, dim}), pool(k), pool(v), out.output(),
            {.causal = true,
             .softcap = 2.0F,
             .q_offsets = TensorView(offsets, DType::i32, {3}),
             .kv_lens = TensorView(lens, DType::i64, {2}),
             .page_table = TensorView(ids.data(), DType::i32, {2, pages}, {0, 1}),
             .lse = MutableTensorView(lse.bytes.data(), f32, {queries, heads}, {1, queries})});
  EXPECT_EQ(out.bytes, dense.out.bytes);
  for (i64 i = 0; i < lse.size(); ++i) ASSERT_EQ(lse[i % heads * queries + i / heads], dense.lse[i]) << i;
}

TEST(AttentionCpuCases, AMillionEqualKeysAverageExactly) {
  const auto zero = HostTensor::filled(e4m3, {1, 1, 1, 1}, 0);
  const auto element = HostTensor::filled(e4m3, {1}, 2.25F);
  const auto scale = HostTensor::filled(f32, {}, 0.5F);
  const TensorView kv(element.bytes.data(), e4m3, {1, 1 << 20, 1, 1}, {0, 0, 0, 0});
  EXPECT_EQ(attend(zero.view(), kv, {kv, scale.view(), Format::fp8_tensor}).out[0], 1.125F);
}

TEST(AttentionCpuCases, A16BitReferenceMovesOnlyPastItsHeadroom) {
  using namespace ops::attention;
  float held = no_maximum;
  for (const auto& [logit, reference] : {std::pair{-3.0F, -3.0F}, {11.5F, -3.0F}, {12.5F, 12.5F}, {0.0F, 12.5F}}) {
    held = raised_reference<f16>(held, logit, 1);
    EXPECT_EQ(held, reference) << logit;
  }
}

TEST(AttentionCpuCases, IndexArraysWithoutMemoryStillDescribeTheLayout) {
  const MutableTensorView q(nullptr, bf16, {5, 2, 8});
  const TensorView pool(nullptr, bf16, {9, 1 << 20, 1, 8});
  AttentionOptions options = {.q_offsets = TensorView(nullptr, DType::i32, {4}),
                              .kv_lens = TensorView(nullptr, DType::i32, {3}),
                              .page_table = TensorView(nullptr, DType::i64, {3, i64{1} << 45})};
  const auto describe = [&] { return ops::attention::describe(q, pool, pool, q, options); };
  EXPECT_EQ(describe().sequences.count_with_padding(), 5);
  EXPECT_EQ(describe().sequences.kv_rows, ops::attention::max_length);
  EXPECT_TRUE(describe().pages.table);
  options.q_offsets = TensorView(nullptr, DType::i32, {(1 << 30) - 1});
  EXPECT_THAT(describe, fails(value, "(sequences + 2) × heads must be under 2^31"));
}

TEST(AttentionCpuCases, Exp2IsAccurate) {
  for (int step = -126 * 999; step < 127 * 999; ++step) {
    const float x = static_cast<float>(step) / 999;
    ASSERT_NEAR(cpu::exp2(x) / std::exp2(double{x}), 1, step % 999 == 0 ? 0 : 0x1p-23) << x;
  }
  EXPECT_EQ(cpu::exp2(-HUGE_VALF), 0);
  EXPECT_EQ(cpu::exp2(HUGE_VALF), HUGE_VALF);
  EXPECT_TRUE(std::isnan(cpu::exp2(NAN)));
}

TEST(AttentionCpuCases, RefusesBadInputAndLeavesOutputsUntouched) {
  const auto q = HostTensor::normal(bf16, {1, 2, 4, 8}, 1);
  HostTensor out(f32, q.shape);
  const auto with = [&](const AttentionOptions& options) {
    return [=, &q, &out] { attention(q.view(), q.view(), q.view(), out.output(), options); };
  };
  const auto with_kv = [&](const Dims& k_shape, const Dims& v_shape, DType dtype = bf16) {
    return [=, &q, &out] {
      attention(q.view(), TensorView(q.bytes.data(), bf16, k_shape), TensorView(q.bytes.data(), dtype, v_shape),
                out.output());
    };
  };
  const MutableTensorView inside_out(out.bytes.data(), f32, {1});

  EXPECT_THAT(with_kv({2, 4, 8}, {2, 4, 8}), fails(value, "k has shape [2, 4, 8]; without kv_offsets"));
  EXPECT_THAT(with_kv({1, 2, 4, 7}, q.shape), fails(value, "same head dimension"));
  EXPECT_THAT(with_kv(q.shape, {1, 3, 4, 8}), fails(value, "v has shape [1, 3, 4, 8]"));
  EXPECT_THAT(with_kv(q.shape, {1, 2, 4, 257}), fails(value, "from 1 to 256"));
  EXPECT_THAT(with_kv({1, 2, 3, 8}, {1, 2, 3, 8}), fails(value, "q has 4 heads and k has 3"));
  EXPECT_THAT(with_kv({1, 2, 0, 8}, {1, 2, 0, 8}), fails(value, "at least one head"));
  EXPECT_THAT(with_kv({1, 1 << 29, 1, 8}, q.shape), fails(value, "at most 2^28"));
  EXPECT_THAT(with_kv({1, 1 << 28, 8, 8}, q.shape), fails(value, "under 2^31"));
  EXPECT_THAT(with_kv(q.shape, q.shape, e4m3), fails(type, "bf16, bf16 and e4m3"));
  EXPECT_THAT(with({.window = {.left = -1}}), fails(value, "left side is -1", "None"));
  EXPECT_THAT(with({.align = Align{7}}), fails(value, "align is 7"));
  EXPECT_THAT(with({.scale = HUGE_VALF}), fails(value, "scale is inf"));
  EXPECT_THAT(with({.sinks = TensorView(q.bytes.data(), bf16, {3})}), fails(value, "sinks has shape [3]"));
  EXPECT_THAT(with({.kv_lens = TensorView(q.bytes.data(), f32, {1})}), fails(type, "kv_lens has type f32"));
  EXPECT_THAT(with({.out_scale = TensorView(inside_out)}), fails(value, "overlaps out_scale"));
  EXPECT_THAT(with({.lse = inside_out}), fails(value, "lse has shape [1]; it must be [1, 2, 4]"));
  EXPECT_THAT(with({.amax = inside_out}), fails(value, "amax at", "overlaps out"));
  EXPECT_TRUE(out.untouched());
}

}  // namespace
}  // namespace samebits
