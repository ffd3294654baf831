// The CPU back end's threads.
#include "cpu/threads.h"

#include <gmock/gmock.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

#include "samebits/runtime.h"
#include "support/threads.h"

namespace samebits {
namespace {

using testing::StrEq;
using testing::ThrowsMessage;

TEST(Threads, EachTaskRunsOnce) {
  omp_set_num_threads(5);
  std::vector<std::atomic<int>> runs(1000);
  cpu::parallel_for(std::ssize(runs), [&](i64 i) { ++runs[i]; });
  for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
}

TEST(Threads, AFailureStopsTheOtherTasksAndIsTheOneReported) {
  omp_set_num_threads(3);
  const auto task = [](i64 i) {
    if (i == 2) throw std::runtime_error("first");
    for (;;) cpu::allow_interrupt();
  };
  EXPECT_THAT([&] { cpu::parallel_for(100, task); }, ThrowsMessage<std::runtime_error>(StrEq("first")));
}

TEST(Threads, TheCallerIsInterruptedWhileItWaitsForAnotherThread) {
  omp_set_num_threads(2);
  set_interrupt_check([] { throw std::runtime_error("stop"); });
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> other_has_started = false;
  const auto task = [&](i64) {
    if (std::this_thread::get_id() == caller) return other_has_started.wait(false);
    other_has_started = true;
    other_has_started.notify_one();
    for (;;) cpu::allow_interrupt();
  };
  EXPECT_THAT([&] { cpu::parallel_for(2, task); }, ThrowsMessage<std::runtime_error>(StrEq("stop")));
  set_interrupt_check(nullptr);
}

}  // namespace
}  // namespace samebits
