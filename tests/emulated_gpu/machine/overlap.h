// Programmatic dependent launch (PDL). Kernels run one after the other here, so it keeps track of those that a GPU
// might still be running when the next one starts.
#pragma once

#include <algorithm>

#include "machine/global_races.h"

namespace samebits::emulated {

struct Unfinished {
  /// A kernel of the caller's, which may touch anything.
  bool has_foreign = true;
  std::vector<GlobalRaces> launches = {};

  [[nodiscard]] bool conflicts_with(const GlobalAccess& access) const {
    return has_foreign || std::ranges::any_of(launches, [&](const auto& each) { return each.conflicts_with(access); });
  }
};

struct Overlap {
  /// Null in a launch without PDL.
  Unfinished* previous = nullptr;
  bool waits = false;
  /// Some block waits before it lets the next kernel start, which so finds all earlier ones finished.
  bool holds_back = false;

  /// Adds the launch that has just run.
  void end(GlobalRaces accesses) const {
    if (previous == nullptr) return;
    if (!waits) fault("ends with no thread having waited for the previous kernel, which the next may then overtake");
    if (holds_back) *previous = {.has_foreign = false};
    previous->launches.push_back(std::move(accesses));
  }
};

}  // namespace samebits::emulated
