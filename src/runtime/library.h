// NVIDIA's libraries are opened at run time, so that samebits builds and loads on a machine without them.
#pragma once

#include <string>

namespace samebits::runtime {

/// A shared library. It is never closed: its threads and exit handlers may outlive any owner.
class Library {
 public:
  /// Opens a path, or a bare name on the loader's path. Throws `Kind::unsupported` with the loader's reason.
  explicit Library(const std::string& file);

  /// Throws `Kind::unsupported` if there is no such symbol.
  [[nodiscard]] void* symbol(const char* name) const;

  /// Where the loader found it.
  [[nodiscard]] std::string path() const;

 private:
  void* handle_;
};

/// A C function that returns 0 or an error code. A call hands any such code to `Fail`, which throws.
template <void (*Fail)(const char* name, int code), class... Args>
struct EntryPoint {
  const char* name;
  int (*unchecked)(Args...);

  EntryPoint(const Library& library, const char* name)
      : name(name), unchecked(reinterpret_cast<int (*)(Args...)>(library.symbol(name))) {}

  void operator()(Args... args) const {
    if (const int code = unchecked(args...); code != 0) Fail(name, code);
  }
};

}  // namespace samebits::runtime
