// A stack of its own, on which a task can stop and go on.
#pragma once

#include <csetjmp>
#include <exception>
#include <functional>
#include <memory>

namespace samebits::emulated {

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// The fiber is new, or its last task has ended.
  void assign(const std::function<void()>& task) { task_ = &task; }

  /// Runs the task until it yields, and then returns false, or until it ends. What it throws comes out here.
  bool resume();
  void yield();

 private:
  static void serve();

  std::unique_ptr<char[]> stack_;
  std::jmp_buf own_;
  std::jmp_buf caller_;
  const std::function<void()>* task_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace samebits::emulated
