#pragma once

#include "common/base.h"
#include "device/core/order.h"
#include "ops/recurrent/spec.h"
#include "samebits/activation.h"

namespace samebits::ops::conv {

inline constexpr int max_width = 4;
inline constexpr int threads = 128;
inline constexpr int tile_tokens = 24;

/// How a thread's channels lie in memory. In the layouts of 4, the channels of x and the output are adjacent, and the
/// weights are contiguous.
enum class Layout : u8 {
  any,                // a thread has one channel
  adjacent_channels,  // of the state too
  adjacent_steps,     // the state is contiguous
};

/// A thread takes a few channels through a tile of tokens.
struct Config {
  DType x = DType::bf16;
  DType weight = DType::bf16;
  u8 width = 4;
  u8 history = 3;  // inputs that the state holds
  bool silu = false;
  Layout layout = Layout::any;
  bool brief = false;  // for sequences of a few tokens: fewer loads in flight in a thread, and more threads on an SM

  SB_KERNEL(conv::causal_conv1d, "ops/conv/gpu/conv.cuh", x, weight, width, history, silu, layout, brief);

  SB_CONSTEVAL int channels() const { return layout == Layout::any ? 1 : 4; }
  /// Tokens that load while as many others are summed.
  SB_CONSTEVAL int batch() const { return brief ? 1 : 8; }
  SB_CONSTEVAL int blocks_per_sm() const { return brief ? 8 : 6; }
};

/// A call, after its checks. Packed tokens are a batch of one.
struct Params {
  View4 x;  // [B, T, C, 1]
  View4 out;
  View4 weight;  // [C, W, 1, 1]
  Vector bias;
  Activation activation;
  recurrent::Sequences sequences;  // the state is [slots, C, history, 1]
  u32 items = 0;                   // on a GPU: tiles × slices of channels
  core::Divisor slices = {};
  u32 resident = 0;  // blocks that run at once

  [[nodiscard]] constexpr bool empty() const { return x.shape[0] == 0 || x.shape[1] == 0 || x.shape[2] == 0; }
};

}  // namespace samebits::ops::conv
