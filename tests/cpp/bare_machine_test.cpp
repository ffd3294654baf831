// A machine without a driver or without NVRTC. Nothing in this program loads NVRTC, which would stay loaded.
#include <gmock/gmock.h>

#include <cstdlib>

#include "samebits/samebits.h"
#include "support/refusal.h"

namespace samebits {
namespace {

using test::fails;
using testing::HasSubstr;

const Kernel any_kernel = quantize_kernels({nullptr, DType::f32, {1}}, {nullptr, DType::e4m3, {1}}).front();

TEST(BareMachine, WithoutADriverOnlyGpuCallsFail) {
  const DriverInfo driver = driver_info();
  if (!driver.version.empty()) GTEST_SKIP() << "this machine has a driver";
  EXPECT_THAT(driver.error, HasSubstr("no usable NVIDIA driver"));
  EXPECT_TRUE(driver.gpus.empty());

  const float x = 448;
  unsigned char data = 0;
  float scale = 0;
  const auto quantize_on = [&](Device device) {
    quantize({&x, DType::f32, {1}, device}, {&data, DType::e4m3, {1}, device}, {&scale, DType::f32, {1}, device},
             {.scale = 1.0F});
  };
  EXPECT_THAT([&] { quantize_on(Device::cuda()); }, fails(Error::Kind::unsupported, driver.error));
  EXPECT_EQ(data, 0);
  quantize_on(Device::cpu());
  EXPECT_EQ(data, 0x7E);
}

TEST(BareMachine, AMissingNvrtcIsNamedWithTheRemedy) {
  setenv("SAMEBITS_NVRTC", "/nowhere/libnvrtc.so.13", 1);
  EXPECT_THAT([] { compile(any_kernel, "sm_90a"); },
              fails(Error::Kind::unsupported, "NVRTC 13", "nvidia-cuda-nvrtc", "/nowhere/libnvrtc.so.13"));
  EXPECT_EQ(nvrtc_info().version, "");
  EXPECT_THAT(nvrtc_info().error, HasSubstr("SAMEBITS_NVRTC"));
  EXPECT_EQ(compile_count(), 0);
}

TEST(BareMachine, AnotherLibraryIsNotTakenForNvrtc) {
  setenv("SAMEBITS_NVRTC", "libm.so.6", 1);
  EXPECT_THAT(nvrtc_info().error, HasSubstr("libm.so.6 has no function nvrtcVersion"));
}

TEST(BareMachine, DescribesItself) {
  EXPECT_THAT(std::string(version()), testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
  EXPECT_GE(cpu_info().threads, 1);
  EXPECT_THAT(cpu_info().instruction_set, testing::AnyOf("avx2", "portable"));
}

}  // namespace
}  // namespace samebits
