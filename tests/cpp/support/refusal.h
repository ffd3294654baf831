#pragma once

#include <gmock/gmock.h>

#include "samebits/error.h"

namespace samebits::test {

/// Matches a callable that throws an `Error` of this kind, whose message holds every one of `parts`.
template <class... Parts>
auto fails(Error::Kind kind, const Parts&... parts) {
  using testing::Property;
  return testing::Throws<Error>(
      testing::AllOf(Property(&Error::kind, kind), Property(&Error::what, testing::HasSubstr(parts))...));
}

}  // namespace samebits::test
