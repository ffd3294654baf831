// The model of the special-function unit, against results that were recorded on an H200.
#include "cpu/approximate.h"

#include <gtest/gtest.h>

#include <cmath>

namespace samebits::cpu {
namespace {

/// Of the results for every 61st number from `first` up to `end`, which reach every piece many times.
u64 checksum(float (*function)(float), float first, float end) {
  u64 sum = 0;
  for (u32 bits = bits_of(first), weight = 1; bits < bits_of(end); bits += 61, weight += 2) {
    sum += u64{bits_of(function(float_of(bits)))} * weight;
  }
  return sum;
}

TEST(Approximate, EveryPieceHasTheGpusBits) {
  EXPECT_EQ(checksum(approximate::exp2, 1, 2), 0x1B243FFC1D114779U);
  EXPECT_EQ(checksum(approximate::log2, 0.5F, 4), 0x01EED742108B30CDU);
  EXPECT_EQ(checksum(approximate::reciprocal, 1, 2), 0x15E6830E870579DBU);
  EXPECT_EQ(checksum(approximate::rsqrt, 1, 4), 0x57D06EF4096CAE5BU);
  EXPECT_EQ(checksum(approximate::tanh, 0x1p-9F, 8), 0x18B7A38BD74BE8F3U);
}

TEST(Approximate, TheEdgesHaveTheGpusBits) {
  const struct {
    float (*function)(float);
    float x;
    u32 bits;
  } cases[] = {
      {approximate::exp2, -0x1p-24F, 0x3F800000},
      {approximate::exp2, -0x1p-23F, 0x3F7FFFFE},
      {approximate::exp2, -64, 0x1F800000},
      {approximate::exp2, -0x1.fffffep6F, 0},
      {approximate::exp2, 0x1.fffffep6F, 0x7F7FFFA8},
      {approximate::exp2, 128, 0x7F800000},
      {approximate::exp2, -HUGE_VALF, 0},
      {approximate::log2, 0x1p-149F, 0xFF800000},
      {approximate::log2, 0x1p-126F, 0xC2FBFFFF},
      {approximate::log2, -0x1p-83F, 0x7FFFFFFF},
      {approximate::reciprocal, -0x1p-149F, 0xFF800000},
      {approximate::reciprocal, 0x1p126F, 0x00800000},
      {approximate::reciprocal, 0x1.000002p126F, 0},
      {approximate::rsqrt, 0x1p-126F, 0x5F000000},
      {approximate::rsqrt, HUGE_VALF, 0},
      {approximate::tanh, -0x1p-149F, 0x80000001},
      {approximate::tanh, -HUGE_VALF, 0xBF800000},
  };
  for (const auto& [function, x, bits] : cases) {
    EXPECT_EQ(bits_of(function(x)), bits) << x;
    EXPECT_EQ(bits_of(function(-NAN)), 0x7FFFFFFFU);
  }
}

}  // namespace
}  // namespace samebits::cpu
