// Branches, barriers and fences.
#include "instructions/lanewise.h"
#include "machine/block.h"

namespace samebits::emulated {
namespace {

template <bool Waits>
void barrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Modes modes = instruction.modes;
  const bool reduces = static_cast<Reduction>(modes.variant) != Reduction::none;
  const Row* sources = &instruction.operands[reduces ? 1 : 0];
  const int lane = std::countr_zero(lanes);
  const bool counted = modes.count == (reduces ? 4 : 2);
  if (Waits) warp.barrier = &instruction;
  warp.block.arrive(warp, warp.get<u32>(sources[0], lane), counted ? warp.get<u32>(sources[1], lane) : 0,
                    reduces ? warp.where(instruction.operands[modes.count - 1], modes.negated) : 0);
}

void trap(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*lanes*/) { fault("traps"); }
void sleep(Warp& warp, const Instruction& /*instruction*/, Mask /*lanes*/) { warp.polled = true; }

void meet(Warp& warp, const Instruction& /*instruction*/, Mask /*lanes*/) { warp.block.races.meet(warp.index); }

void fence(Warp& warp, const Instruction& /*instruction*/, Mask /*lanes*/) {
  warp.block.global.release();
  warp.block.global.acquire();
}

void wait_for_previous_kernel(Warp& warp, const Instruction& /*instruction*/, Mask lanes) {
  warp.early &= ~lanes;
  warp.block.global.wait_for_previous_kernel();
}

void let_next_kernel_start(Warp& warp, const Instruction& /*instruction*/, Mask lanes) {
  warp.block.global.let_next_kernel_start((warp.early & lanes) != 0);
}

Handler with_flow(Decoder& d, Flow flow, Handler handler = do_nothing) {
  d.instruction.flow = flow;
  return handler;
}

Handler named_barrier(Decoder& d) {
  d.ignore({"cta", "aligned"});
  if (d.take("warp") && d.take("sync")) return with_flow(d, Flow::warp_barrier, meet);
  if (d.take("arrive")) return with_flow(d, Flow::aligned, barrier<false>);
  if (d.take("red")) d.modes.variant = 1 + d.take_one_of({"popc", "and", "or"});
  return d.modes.variant != 0 || d.take("sync") ? with_flow(d, Flow::aligned, barrier<true>) : nullptr;
}

}  // namespace

Handler decode_control(Decoder& d) {
  d.take("uni");
  if (d.name == "bra") {
    d.instruction.offsets[0] = d.statement.target;
    return with_flow(d, Flow::branch);
  }
  if (d.name == "ret" || d.name == "exit") return with_flow(d, Flow::exit);
  if (d.name == "bar" || d.name == "barrier") return named_barrier(d);
  if (d.name == "trap") return trap;
  if (d.name == "nanosleep") return sleep;
  if (d.name == "griddepcontrol" && d.take("wait")) return wait_for_previous_kernel;
  if (d.name == "griddepcontrol" && d.take("launch_dependents")) return let_next_kernel_start;
  if (d.name != "fence" && d.name != "membar" && d.name != "prefetch") return nullptr;
  const bool orders_blocks = d.name != "prefetch" && d.take_one_of({"gpu", "gl", "sys"}) >= 0;
  d.ignore_all();
  return orders_blocks ? fence : do_nothing;
}

}  // namespace samebits::emulated
