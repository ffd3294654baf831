#include "machine/global_view.h"

namespace samebits::emulated {

void GlobalView::restart(u64 block) {
  actor_ = launch_.races.new_actor(block);
  waits_ = starts_next_early_ = false;
}

void GlobalView::end() {
  if (!guesses_.empty()) {
    fault("has relied on what an earlier kernel may still write, since it read it only before griddepcontrol.wait, at ",
          launch_.program.quote(guesses_.begin()->second), ", and ends");
  }
  if (waits_) launch_.overlap.waits = true;
  if (waits_ && !starts_next_early_) launch_.overlap.holds_back = true;
}

void GlobalView::check_overlap(const GlobalAccess& access, bool early, int line) {
  if (!early) return void(guesses_.erase(access.address));
  if (!launch_.overlap.previous->conflicts_with(access)) return;
  if (access.writes) fault("writes what an earlier kernel may still use, before griddepcontrol.wait");
  guesses_.emplace(access.address, line);
}

}  // namespace samebits::emulated
