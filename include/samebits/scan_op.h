// The operators that `scan` has built in. Kernels include this file too, so it includes nothing.
#pragma once

namespace samebits {

/// A NaN makes every later result NaN. Of two equal values, `min` and `max` keep the earlier.
enum class ScanOp : unsigned char {
  sum,
  prod,
  min,
  max,
  logsumexp,  ///< log(exp(a) + exp(b)), for floats only
};

/// The enumerator's own spelling, such as "sum".
constexpr const char* name_of(ScanOp op) {
  switch (op) {
    case ScanOp::sum: return "sum";
    case ScanOp::prod: return "prod";
    case ScanOp::min: return "min";
    case ScanOp::max: return "max";
    case ScanOp::logsumexp: return "logsumexp";
  }
  return "unknown";
}

}  // namespace samebits
