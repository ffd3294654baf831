// The workaround for Blackwell's tensor maps of small tensors, on a fake driver.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <utility>
#include <vector>

#include "fake_driver/fake_driver.h"
#include "runtime/gpu.h"
#include "samebits/runtime.h"

namespace samebits::runtime {
namespace {

constexpr u64 faulty_bit = u64{1} << 21;
constexpr std::array box = {1, 1, 8, 32};

class SmallTensorMaps : public testing::Test {
 protected:
  SmallTensorMaps() {
    setenv("SAMEBITS_ALLOW_UNTESTED", "1", 1);
    unsetenv("SAMEBITS_ARCH");
    // A fake map's second word is this count. So the driver sets the faulty bit, and all the higher ones.
    driver_.encodings |= ~(faulty_bit - 1);
  }

  /// The bits that differ between the library's map and the driver's last.
  [[nodiscard]] u64 changed_bits(const Gpu& gpu, const View4& view) const {
    TensorMap map = gpu.tensor_map(view, box);
    EXPECT_EQ(std::exchange(map.opaque[0], 0), reinterpret_cast<u64>(view.data));
    const u64 changed = std::exchange(map.opaque[1], 0) ^ driver_.encodings;
    EXPECT_THAT(map.opaque, testing::Each(0));
    return changed;
  }

  fake::Thread& driver_ = *reinterpret_cast<fake::Thread* (*)()>(Library(FAKE_DRIVER).symbol("fake_thread"))();
  alignas(16) char data_[32] = {};
};

TEST_F(SmallTensorMaps, OnlyBlackwellsLoseTheBitAndAlsoAtANewAddress) {
  std::set<std::string> seen;
  for (const GpuInfo& info : driver_info().gpus) {
    if (!info.supported || architecture_named(info.arch).portable() || !seen.insert(info.arch).second) continue;
    const u64 expected = info.arch == "sm_100a" || info.arch == "sm_103a" ? faulty_bit : 0;
    const Gpu gpu(info.index, nullptr);
    View4 view = {data_, DType::bf16, {1, 1, 8, 32}, {0, 0, 64, 1}};
    EXPECT_EQ(changed_bits(gpu, view), expected) << info.arch;

    const u64 encodings = driver_.encodings;
    view.data = data_ + 16;
    EXPECT_EQ(changed_bits(gpu, view), expected) << info.arch;
    EXPECT_EQ(driver_.encodings, encodings) << "the map was not moved";
  }
  EXPECT_THAT(seen, testing::IsSupersetOf({"sm_90a", "sm_100a", "sm_103a"}));
}

TEST_F(SmallTensorMaps, TheSpanFromTheFirstByteToTheLastDecides) {
  const std::vector<GpuInfo> gpus = driver_info().gpus;
  const Gpu gpu(std::ranges::find(gpus, "sm_100a", &GpuInfo::arch)->index, nullptr);
  // Two rows that span 128 KiB, and one element less.
  EXPECT_EQ(changed_bits(gpu, {data_, DType::bf16, {1, 1, 2, 64}, {0, 0, 65536 - 64, 1}}), 0);
  EXPECT_EQ(changed_bits(gpu, {data_, DType::bf16, {1, 1, 2, 63}, {0, 0, 65536 - 64, 1}}), faulty_bit);
  // Neither a broadcast nor an axis that is never stepped along adds to it.
  EXPECT_EQ(changed_bits(gpu, {data_, DType::f32, {1, 1 << 20, 8, 32}, {i64{1} << 50, 0, 32, 1}}), faulty_bit);
  EXPECT_EQ(changed_bits(gpu, {data_, DType::e4m3, {2, 1, 8, 32}, {i64{1} << 32, 0, 32, 1}}), 0);
}

}  // namespace
}  // namespace samebits::runtime
