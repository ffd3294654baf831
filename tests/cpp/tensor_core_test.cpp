#include "cpu/tensor_core.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "cpu/formats.h"
#include "cpu/machine.h"
#include "samebits/text.h"

namespace samebits::cpu {
namespace {

using DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2;

/// One step on these pairs of operands, and zeros.
float step(DType type, float accumulator, const std::vector<std::pair<float, float>>& operands) {
  std::array<u8, block_bytes> a{};
  std::array<u8, block_bytes> b{};
  for (i64 k = 0; const auto& [x, y] : operands) {
    store(a.data(), type, k, x);
    store(b.data(), type, k++, y);
  }
  return tensor_core_step(accumulator, a.data(), type, b.data(), type);
}

TEST(TensorCore, TruncatesEachTermBelowTheLargest) {
  EXPECT_EQ(step(bf16, 0, {{1, 1}, {-1, 1}, {0x1.8p-25F, 1}}), 0x1p-25F);
  EXPECT_EQ(step(bf16, -0x1.8p-25F, {{1, 1}, {-1, 1}}), -0x1p-25F);
  EXPECT_EQ(step(e5m2, 0, {{1, 1}, {-1, 1}, {0x1.8p-13F, 1}}), 0x1p-13F);
}

TEST(TensorCore, TruncatesTheSum) {
  EXPECT_EQ(step(bf16, 1, {{0x1.Cp-23F, 1}}), 1 + 0x1p-23F);
  EXPECT_EQ(step(e5m2, -1, {{-1, 1}, {-0x1.8p-12F, 1}}), -2 - 0x1p-12F);
}

TEST(TensorCore, AlignsToExponentsThatAreNotRenormalized) {
  EXPECT_EQ(step(bf16, 0x1p-25F, {{1.5F, 1.5F}, {-1.5F, 1.5F}}), 0x1p-25F);
  EXPECT_EQ(step(bf16, 0x1p-25F, {{2.25F, 1}, {-2.25F, 1}}), 0);
  EXPECT_EQ(step(f16, 0x1p-40F, {{0x1p-24F, 1}, {-0x1p-24F, 1}}), 0);
  EXPECT_EQ(step(bf16, 0x1p-40F, {{0, 0x1p100F}}), 0x1p-40F);
}

TEST(TensorCore, FollowsIeeeForInfinitiesAndNan) {
  EXPECT_EQ(step(bf16, 1, {{HUGE_VALF, -1}, {0x1p127F, 0x1p127F}}), -HUGE_VALF);
  EXPECT_TRUE(std::isnan(step(f16, 1, {{HUGE_VALF, 0}})));
  EXPECT_TRUE(std::isnan(step(f16, HUGE_VALF, {{HUGE_VALF, -1}})));
  EXPECT_TRUE(std::isnan(step(e4m3, 1, {{NAN, 0}})));
}

TEST(TensorCore, MeetsFp32sLimitsOnlyInTheSum) {
  EXPECT_EQ(step(bf16, 0, {{0x1p100F, 0x1p100F}, {-0x1p100F, 0x1p100F}}), 0);
  EXPECT_EQ(step(bf16, 0, {{0x1p64F, -0x1p64F}}), -HUGE_VALF);
  EXPECT_EQ(step(bf16, 0, {{0x1p-75F, 0x1p-75F}, {0x1.8p-75F, 0x1p-75F}}), 0x1p-149F);
}

#ifdef __x86_64__

/// Rows that each keep to a band of codes, wide or narrow, with zeros and arbitrary codes mixed in at varied rates.
std::vector<u8> wild_panel(DType type, std::mt19937& random) {
  const Encoding format = encoding_of(type);
  const u32 one = static_cast<u32>(format.bias()) << format.fraction_bits;
  std::vector<u8> bytes;
  for (int row = 0; row < panel_rows; ++row) {
    const u32 widest_sum = one + (1U << format.fraction_bits) - 1;
    const u32 top = random() % 4 == 0 ? widest_sum : random() % (format.largest + 1);
    const u32 width = 1 + random() % (1U << random() % 13);
    const u32 signs = 1 + random() % 2;
    const u64 rarity = 1UL << random() % 14;
    for (int k = 0; k < panel_depth; ++k) {
      u32 code = (top - lesser<u32>(random() % width, top)) | random() % signs * format.sign();
      if (random() % rarity == 0) code &= format.sign();
      if (random() % (16 * rarity) == 0) code = random();
      for (int byte = 0; byte < size_of(type); ++byte) bytes.push_back(code >> (8 * byte));
    }
  }
  return bytes;
}

TEST(TensorCore, Avx2EqualsTheSpecification) {
  if (!has_avx2()) GTEST_SKIP() << "needs AVX2";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [a_type, b_type] :
       {std::pair{bf16, bf16}, {f16, f16}, {e4m3, e4m3}, {e4m3, e5m2}, {e5m2, e4m3}, {e5m2, e5m2}}) {
    for (int trial = 0; trial < (a_type == bf16 ? 200 : 40); ++trial) {
      const std::vector<u8> a_bytes = wild_panel(a_type, random);
      const std::vector<u8> b_bytes = wild_panel(b_type, random);
      const i64 row_bytes = i64{panel_depth} * size_of(a_type);
      const Panel a = {a_bytes.data(), row_bytes, a_type, panel_rows - trial % 3};
      const Panel b = {b_bytes.data(), row_bytes, b_type, panel_rows};
      const int depth = 32 * (1 + trial % 4);

      Accumulators expected = {};
      Accumulators actual = {};
      multiply_add_portable(a, b, depth, expected);
      multiply_add_avx2(a, b, depth, actual);
      for (int i = 0; i < panel_rows; ++i) {
        for (int j = 0; j < panel_rows; ++j) {
          ASSERT_EQ(encode(f32, actual[i][j]), encode(f32, expected[i][j]))
              << a_type << " by " << b_type << ", trial " << trial << ", at " << i << ", " << j;
        }
      }
    }
  }
}

#endif

}  // namespace
}  // namespace samebits::cpu
