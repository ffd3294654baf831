#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <exception>

namespace samebits::test {

/// Runs `task` in a child process, which succeeds if it returns true.
pid_t spawn(const auto& task) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(task() ? 0 : 1);
  } catch (...) {
    std::terminate();  // or the child would go on to the parent's other tests
  }
}

inline bool succeeds(pid_t child) {
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace samebits::test
