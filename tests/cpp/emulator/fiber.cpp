// swapcontext makes a system call, which would take most of a test's time. So a context only starts a fiber, and jumps
// do the rest. The fortified jump refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "emulator/fiber.h"

#include <ucontext.h>

#include <utility>

namespace samebits::emulated {
namespace {

constexpr std::size_t stack_bytes = 64 << 10;
Fiber* starting = nullptr;

}  // namespace

Fiber::Fiber() : stack_(std::make_unique_for_overwrite<char[]>(stack_bytes)) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&context, serve, 0);
  starting = this;
  if (_setjmp(caller_) == 0) setcontext(&context);
}

bool Fiber::resume() {
  if (_setjmp(caller_) == 0) _longjmp(own_, 1);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return task_ == nullptr;
}

void Fiber::yield() {
  if (_setjmp(own_) == 0) _longjmp(caller_, 1);
}

void Fiber::serve() {
  for (Fiber& self = *starting;; self.task_ = nullptr) {
    self.yield();
    try {
      (*self.task_)();
    } catch (...) {
      self.error_ = std::current_exception();
    }
  }
}

}  // namespace samebits::emulated
