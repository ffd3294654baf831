// A toy layer: a linear projection, then causal self-attention. The same code runs on the CPU and on a GPU.
#pragma once

#include <samebits/samebits.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

inline constexpr int tokens = 200;
inline constexpr int heads = 2;
inline constexpr int head_dim = 64;
inline constexpr int width = heads * head_dim;

using Bf16 = std::uint16_t;

/// `x` and `hidden` are `[tokens, width]`, `weight` is `[width, width]`, and `out` is `[tokens, heads, head_dim]`.
inline void run_layer(const Bf16* x, const Bf16* weight, Bf16* hidden, float* out, samebits::Device device,
                      samebits::Stream stream = nullptr) {
  using samebits::DType;
  using samebits::TensorView;
  samebits::gemm(TensorView(x, DType::bf16, {tokens, width}, device),
                 TensorView(weight, DType::bf16, {width, width}, device),
                 {hidden, DType::bf16, {tokens, width}, device}, {.alpha = 1.0F / width}, {.stream = stream});

  const TensorView qkv(hidden, DType::bf16, {1, tokens, heads, head_dim}, device);
  samebits::attention(qkv, qkv, qkv, {out, DType::f32, qkv.shape, device}, {.causal = true, .scale = 1.0F / head_dim},
                      {.stream = stream});
}

// Inputs whose result is easy to work out: token t holds value_of(t) everywhere, and so does its projection.

inline float value_of(int token) { return static_cast<float>(token % 9 - 4) / 4; }
inline Bf16 to_bf16(float exact) { return static_cast<Bf16>(std::bit_cast<std::uint32_t>(exact) >> 16); }

inline std::vector<Bf16> make_x() {
  std::vector<Bf16> x;
  for (int token = 0; token < tokens; ++token) x.insert(x.end(), width, to_bf16(value_of(token)));
  return x;
}

inline std::vector<Bf16> make_weight() { return std::vector(std::size_t{width} * width, to_bf16(1)); }

/// Compares `out` with the result in double precision, and returns the program's exit status.
inline int report(const std::vector<float>& out) {
  int wrong = 0;
  for (int query = 0; query < tokens; ++query) {
    double sum = 0;
    double total = 0;
    for (int key = 0; key <= query; ++key) {
      const double weight = std::exp(value_of(query) * value_of(key));
      sum += weight * value_of(key);
      total += weight;
    }
    for (int i = 0; i < width; ++i) wrong += std::abs(out[query * width + i] - sum / total) < 4e-3 ? 0 : 1;
  }
  std::cout << "samebits " << samebits::version() << ": " << wrong << " of " << out.size() << " outputs are wrong\n";
  return wrong == 0 ? 0 : 1;
}
