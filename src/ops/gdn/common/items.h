#pragma once

#include "common/base.h"
#include "device/core/order.h"

namespace samebits::ops::gdn {

/// A kernel's units of work, numbered along three axes. The last is the fastest.
struct Items {
  u32 count = 0;
  core::Divisor heads;
  core::Divisor parts;

  struct Place {
    int outer;
    int head;
    int part;
  };

  static constexpr Items of(i64 outer, int heads, int parts) {
    return {static_cast<u32>(outer * heads * parts), core::Divisor(heads), core::Divisor(parts)};
  }

  [[nodiscard]] constexpr Place at(u32 item) const {
    const int whole = parts.quotient(static_cast<int>(item));
    return {heads.quotient(whole), heads.remainder(whole), parts.remainder(static_cast<int>(item))};
  }
};

}  // namespace samebits::ops::gdn
