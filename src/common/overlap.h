// Whether strided views share memory. The views have passed `check::tensor`, and are not empty.
//
// The question is NP-hard in general. Slices, steps and transposes of one buffer take a few steps; on strides so
// irregular that a million steps don't settle it, the answer is yes.
#pragma once

#include "common/checks.h"

namespace samebits::check {

/// Whether two indices name the same element.
bool may_overlap_itself(const Named& view);

/// Whether a byte belongs to both.
bool may_overlap(const Named& a, const Named& b);

}  // namespace samebits::check
