// The self-test with the real portable kernels, on the emulated GPU. That poses as an untested model which runs PTX.
// A process remembers its trials, so each test that depends on that runs in a child.
#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <string>

#include "runtime/driver.h"
#include "runtime/gpu.h"
#include "samebits/samebits.h"
#include "support/child.h"
#include "support/refusal.h"
#include "support/scratch_cache.h"

namespace samebits {
namespace {

namespace cu = runtime::cu;
using test::fails;

class FirstUse : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"SAMEBITS_ARCH", "SAMEBITS_SELF_TEST"}) unsetenv(name);
    setenv("EMULATED_GPU_NAME", "Emulated Orin", 1);
    setenv("EMULATED_GPU_CAPABILITY", "87", 1);
    if (const NvrtcInfo nvrtc = nvrtc_info(); nvrtc.version.empty()) GTEST_SKIP() << nvrtc.error;
    const DriverInfo driver = driver_info();
    if (driver.gpus.empty() || driver.gpus[0].name != "Emulated Orin") GTEST_SKIP() << "needs the emulated GPU";
  }

  static void in_a_child(const auto& expectations) {
    EXPECT_TRUE(test::succeeds(test::spawn([&] {
      expectations();
      return !HasFailure();
    })));
  }

  test::ScratchCache cache_;
};

/// From now on the driver takes one piece of PTX for another, as a faulty compiler might.
void miscompile(std::string_view right, std::string_view wrong) {
  static const auto load = cu::driver().load_module.unchecked;
  static const std::array pieces = {right, wrong};
  const_cast<cu::Driver&>(cu::driver()).load_module.unchecked = [](cu::Module* module, const void* image) {
    std::string ptx = static_cast<const char*>(image);
    for (std::size_t at = 0; (at = ptx.find(pieces[0], at)) != std::string::npos;) {
      ptx.replace(at, pieces[0].size(), pieces[1]);
    }
    return load(module, ptx.c_str());
  };
}

/// Four numbers on the GPU, which are scanned in place.
class Numbers {
 public:
  using Values = std::array<float, 4>;
  static constexpr Values given = {1, 2, 3, 4};
  static constexpr Values sums = {1, 3, 6, 10};

  Numbers() {
    cu::driver().allocate(&address_, sizeof given);
    cu::driver().copy_to_gpu(address_, given.data(), sizeof given, nullptr);
  }

  void add_up() const {
    const MutableTensorView x(reinterpret_cast<void*>(address_), DType::f32, {4}, Device::cuda());
    scan(x, x);
  }

  [[nodiscard]] Values read() const {
    Values values;
    cu::driver().copy_to_host(values.data(), address_, sizeof values, nullptr);
    return values;
  }

 private:
  runtime::Gpu context_{0, nullptr};
  u64 address_ = 0;
};

TEST_F(FirstUse, AWrongKernelIsAnErrorThatNamesItsOperatorAndWritesNothing) {
  in_a_child([] {
    miscompile("add.rn.f32", "sub.rn.f32");
    const Numbers numbers;
    for (int call = 0; call < 2; ++call) {
      EXPECT_THAT([&] { numbers.add_up(); },
                  fails(Error::Kind::runtime, "self-test of scan on cuda:0 (Emulated Orin, compute_86) failed"));
    }
    EXPECT_EQ(numbers.read(), Numbers::given);
  });
}

TEST_F(FirstUse, ASecondProcessRemembersAPass) {
  for (const bool is_first : {true, false}) {
    in_a_child([&] {
      const Numbers numbers;
      if (!is_first) const_cast<cu::Driver&>(cu::driver()).create_stream.unchecked = [](Stream*, u32) { return 1; };
      numbers.add_up();  // which would fail if it needed a trial's stream again
      EXPECT_EQ(numbers.read(), Numbers::sums);
    });
  }
}

TEST_F(FirstUse, AToleranceDoesNotHideAWrongLayout) {
  in_a_child([] {
    miscompile(".trans.shared", ".shared");
    EXPECT_THAT([] { self_test("attention"); }, fails(Error::Kind::runtime, "self-test of attention", "differ"));
  });
}

TEST_F(FirstUse, EveryTrialPasses) {
  in_a_child([] {
    for (const std::string_view name : self_test_operators()) EXPECT_NO_THROW(self_test(name)) << name;
  });
}

}  // namespace
}  // namespace samebits
