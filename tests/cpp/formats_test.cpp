#include "cpu/formats.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>

#include "samebits/text.h"

namespace samebits::cpu {
namespace {

using enum DType;

class NarrowFormat : public testing::TestWithParam<DType> {};
INSTANTIATE_TEST_SUITE_P(Formats, NarrowFormat, testing::Values(bf16, f16, e4m3, e5m2),
                         testing::PrintToStringParamName());

TEST_P(NarrowFormat, WidensEveryFiniteCodeByItsDefinition) {
  const Encoding format = encoding_of(GetParam());
  const u32 one = 1U << format.fraction_bits;
  for (u32 code = 0; code <= format.largest; ++code) {
    const int field = static_cast<int>(code / one);
    const double fraction = static_cast<double>(code % one) / one;
    const double value = std::ldexp(field == 0 ? 2 * fraction : 1 + fraction, field - format.bias());
    ASSERT_EQ(widen(GetParam(), code), value) << code;
    ASSERT_EQ(widen(GetParam(), code | format.sign()), -value) << code;
  }
  EXPECT_TRUE(std::signbit(widen(GetParam(), format.sign())));
}

TEST_P(NarrowFormat, RoundsToNearestEvenAroundEveryMidpoint) {
  const DType type = GetParam();
  const Encoding format = encoding_of(type);
  for (u32 code = 0; code < format.largest; ++code) {
    const float low = widen(type, code);
    const float middle = low + (widen(type, code + 1) - low) / 2;
    ASSERT_EQ(encode(type, low), code);
    ASSERT_EQ(encode(type, std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(type, middle), code + code % 2);
    ASSERT_EQ(encode(type, -middle), (code + code % 2) | format.sign());
    ASSERT_EQ(encode(type, std::nextafter(middle, HUGE_VALF)), code + 1);
  }
  EXPECT_EQ(encode(type, -0x1p-149F), format.sign());
}

TEST(Formats, HaveTheirKnownLimits) {
  EXPECT_EQ(widen(bf16, 0x7F7F), 0x1.FEp127F);
  EXPECT_EQ(widen(f16, 0x7BFF), 65504);
  EXPECT_EQ(widen(e4m3, 0x7E), 448);
  EXPECT_EQ(widen(e5m2, 0x7B), 57344);
  EXPECT_EQ(widen(f16, 0xFC00), -HUGE_VALF);
  EXPECT_EQ(widen(e5m2, 0x7C), HUGE_VALF);
  EXPECT_TRUE(std::isnan(widen(f16, 0x7C01)));
  EXPECT_TRUE(std::isnan(widen(e4m3, 0xFF)));
  EXPECT_TRUE(std::isnan(widen(e5m2, 0x7D)));
}

TEST(Formats, SixteenBitsOverflowAndFp8Saturates) {
  EXPECT_EQ(encode(f16, 65519), 0x7BFF);
  EXPECT_EQ(encode(f16, 65520), 0x7C00);
  EXPECT_EQ(encode(f16, -HUGE_VALF), 0xFC00);
  EXPECT_EQ(encode(bf16, 0x1.FFp127F), 0x7F80);
  for (const float large : {1e5F, HUGE_VALF}) {
    EXPECT_EQ(encode(e4m3, large), 0x7E);
    EXPECT_EQ(encode(e5m2, -large), 0xFB);
  }
}

TEST(Formats, EveryNanBecomesTheGpusNan) {
  for (const u32 bits : {0x7F800001U, 0xFFC00000U, 0xFFFFFFFFU}) {
    const auto nan = std::bit_cast<float>(bits);
    EXPECT_EQ(encode(f32, nan), 0x7FFFFFFF);
    EXPECT_EQ(encode(bf16, nan), 0x7FFF);
    EXPECT_EQ(encode(f16, nan), 0x7FFF);
    EXPECT_EQ(encode(e4m3, nan), 0x7F);
    EXPECT_EQ(encode(e5m2, nan), 0x7F);
  }
}

TEST(Formats, LoadAndStoreTouchOneElement) {
  std::array<u16, 3> codes = {1, 2, 3};
  store(codes.data(), f16, 1, -2);
  EXPECT_EQ(codes, (std::array<u16, 3>{1, 0xC000, 3}));
  EXPECT_EQ(load(Vector{.data = &codes[2], .stride = -1, .dtype = f16}, 1), -2);
}

}  // namespace
}  // namespace samebits::cpu
