// Threads last for one call. A pool, such as OpenMP's, would hang in a forked child, which inherits its bookkeeping and
// none of its threads.
#include "cpu/threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <utility>
#include <vector>

#include "cpu/machine.h"
#include "samebits/runtime.h"

extern "C" int omp_get_max_threads();

namespace samebits::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds check_period(100);

std::atomic<void (*)()> interrupt_check = nullptr;

class Job {
 public:
  Job(i64 count, const std::function<void(i64)>& task) : count_(count), task_(task) {}

  void run() {
    std::vector<std::future<void>> helpers;
    guarded([&] {
      const i64 wanted = lesser<i64>(count_, thread_limit()) - 1;
      while (std::ssize(helpers) < wanted && next_ < count_) {
        helpers.push_back(std::async(std::launch::async, [this] { work(); }));
      }
    });
    work();
    for (const std::future<void>& helper : helpers) {
      while (helper.wait_for(check_period) != std::future_status::ready) guarded([this] { check(); });
    }
    if (failure_) std::rethrow_exception(failure_);
  }

  void check() {
    if (failed_) throw std::exception();  // `guarded` drops it, and keeps the first
    if (std::this_thread::get_id() != caller_ || Clock::now() < next_check_) return;
    if (void (*const ask)() = interrupt_check) ask();
    next_check_ = Clock::now() + check_period;
  }

  static inline thread_local Job* current = nullptr;

 private:
  void work() {
    const IeeeMode mode;
    Job* const outer = std::exchange(current, this);  // a signal handler may call an operator
    guarded([this] {
      for (i64 i = next_++; i < count_; i = next_++) {
        check();
        task_(i);
      }
    });
    current = outer;
  }

  void guarded(const auto& step) {
    try {
      step();
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  i64 count_;
  const std::function<void(i64)>& task_;
  std::atomic<i64> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_ = Clock::now() + check_period;
};

}  // namespace

// OpenMP's limit is the one that OMP_NUM_THREADS, PyTorch, joblib and threadpoolctl all set.
int thread_limit() { return omp_get_max_threads(); }

void parallel_for(i64 count, const std::function<void(i64)>& task) { Job(count, task).run(); }

void allow_interrupt() { Job::current->check(); }

}  // namespace samebits::cpu

void samebits::set_interrupt_check(void (*check)()) { cpu::interrupt_check = check; }
