#pragma once

#include <stdexcept>
#include <string>

namespace samebits {

/// The one exception that the library throws. Bad input is refused before any launch, so outputs stay untouched.
class Error : public std::runtime_error {
 public:
  enum class Kind : unsigned char {
    value,        ///< a shape, stride, device or option breaks a rule
    type,         ///< an element type breaks a rule
    unsupported,  ///< this machine can't run the call: no driver, no NVRTC, or a GPU without kernels
    runtime,      ///< the driver or the compiler failed
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace samebits
