// The portable back end of attention's backward pass.
#include "ops/attention_backward/common/plan.h"
#include "ops/attention_backward/sm80/config.h"

namespace samebits::ops::attention_backward::sm80 {
namespace {

/// An estimate of what a thread keeps through a step: its gradients, the held operands, S, dP and dS, and some for
/// streamed statistics and for a softcap.
int kept_registers(const Config& config) {
  const int x = config.x_dim;
  const int y = config.y_dim;
  const int gradients = !config.keys_resident() ? x : config.split() ? greater(x, y) : x + y;
  const int held = (config.holds_x() ? x : 0) + (config.holds_y() ? y : 0);
  const int extras = (config.keys_resident() ? 4 : 0) + (config.softcap ? config.tile_rows / 8 : 0);
  return gradients / 2 + held / 4 + config.tile_rows * 5 / 4 + extras;
}

/// The rest of a thread's 255 are for addresses, and for the operands on their way to the tensor core.
constexpr int most_kept_registers = 214;

/// The tallest tile that fits, and with it as much held as fits. Both spare reads of shared memory, and neither changes
/// a bit. Some choice fits every pair of head dimensions into 99 KiB.
Config config_for(const SweepKind& kind, const Architecture& arch) {
  Config config = {kind.dtype, kind.sweep, kind.softcap,   {}, 0, kind.span_rows,
                   kind.x_dim, kind.y_dim, arch.shared_kib};
  for (const int tile_rows : {64, 48, 32, 16}) {
    for (const Held held : {Held::both, Held::x, Held::none}) {
      config.tile_rows = static_cast<u8>(tile_rows);
      config.held = held;
      const bool fits =
          kept_registers(config) <= most_kept_registers && config.shared().bytes <= 1024 * arch.shared_kib;
      if (fits && kind.span_rows % tile_rows == 0) return config;
    }
  }
  return config;
}

void launch_sweep(const SweepLaunch& sweep, Plan& plan) {
  const Config config = config_for(sweep.kind, plan.arch());
  // An axis of extent 1 may have any stride, but the copies behind it need aligned addresses, though they read nothing.
  Params params = sweep.params;
  for (View4* view : {&params.resident_x, &params.resident_y, &params.x, &params.y}) {
    if (view->shape[1] == 1) view->stride[1] = 0;
  }
  plan.launch(config, {.blocks = sweep.blocks, .threads = config.threads, .shared_bytes = config.shared().bytes},
              params);
}

void plan_call(const Problem& problem, Plan& plan) { plan_backward(problem, plan, launch_sweep); }

void list_representatives(Plan& plan) {
  plan.list(config_for(kind_of(true, DType::bf16, false, 128, 128), plan.arch()));
  plan.list(config_for(kind_of(false, DType::bf16, false, 128, 128), plan.arch()));
  plan.list(config_for(kind_of(true, DType::f16, true, 256, 256), plan.arch()));
  plan.list(config_for(kind_of(false, DType::f16, true, 256, 256), plan.arch()));
}

}  // namespace

constexpr Backend<Problem> backend = {Backend<Problem>::supports_all, plan_call, list_representatives};

}  // namespace samebits::ops::attention_backward::sm80
