// What Python can't reach: the portable CPU step, the numbering of tiles, and the C++ options.
#include "samebits/gdn.h"

#include <gtest/gtest.h>

#include <vector>

#include "cpu/machine.h"
#include "ops/gdn/cpu/step.h"
#include "samebits/conv.h"
#include "support/host_tensor.h"

namespace samebits {
namespace {

using DType::bf16;
using DType::f32;
using DType::i32;
using test::HostTensor;

#ifdef __x86_64__
TEST(GdnStep, HasTheSameBitsWithAndWithoutAvx2) {
  if (!cpu::has_avx2()) GTEST_SKIP() << "needs AVX2";
  const auto normal = [](i64 count, unsigned seed) {
    const std::vector<double> values = HostTensor::normal(f32, {count}, seed).values();
    return std::vector<float>(values.begin(), values.end());
  };
  const std::vector<float> k = normal(128, 1);
  const std::vector<float> q = normal(128, 2);
  const std::vector<float> v = normal(64, 3);
  for (const bool round_to_bf16 : {false, true}) {
    const ops::gdn::Step token = {128, 64, k.data(), q.data(), v.data(), 0.9F, -0.01F, round_to_bf16};
    const std::vector<float> before = normal(i64{65} * 128, 4);  // the state, and room for the output
    std::vector<float> portable = before;
    std::vector<float> avx2 = before;
    step_portable(token, portable.data(), &portable[portable.size() - 64]);
    step_avx2(token, avx2.data(), &avx2[avx2.size() - 64]);
    EXPECT_NE(portable, before);
    EXPECT_EQ(portable, avx2);
  }
}
#endif

TEST(Sequences, NumberEveryTileOnce) {
  const int offsets[] = {3, 3, 4, 68, 68, 197, 255, 256, 320};
  ops::recurrent::Sequences sequences;
  sequences.count = 8;
  sequences.tokens = 330;
  sequences.packed = true;
  sequences.offsets = {offsets, 1, i32};
  sequences.state.shape[0] = 8;
  int free = 0;
  int tokens = 0;
  for (int index = 0; index < sequences.spans(); ++index) {
    const ops::recurrent::Span span = sequences.span(index);
    EXPECT_EQ(span.first, tokens);
    EXPECT_EQ(span.padding(), index == 0 || index == 9);
    EXPECT_GE(sequences.first_tile(index, 64), free);
    free = sequences.first_tile(index, 64) + ceil_div(span.length, 64);
    tokens += span.length;
  }
  EXPECT_EQ(tokens, 330);
  EXPECT_LE(free, sequences.tiles(64));
}

TEST(Gdn, RecallsTheValueThatItStoredUnderAKey) {
  HostTensor key = HostTensor::filled(bf16, {1, 1, 64}, 0);
  key.set(5, 1);
  const HostTensor v = HostTensor::normal(bf16, {1, 1, 64}, 0);
  const HostTensor g = HostTensor::filled(f32, {1, 1}, 0);
  const HostTensor beta = HostTensor::filled(f32, {1, 1}, 1);
  const int offsets[] = {0, 1};
  const i64 slot = 1;
  const GdnOptions options = {
      .sequences = {.offsets = TensorView(offsets, i32, {2}), .slots = TensorView(&slot, DType::i64, {1})},
      .l2norm = false,
      .scale = 1.0F};
  for (const auto gdn : {gdn_decode, gdn_prefill}) {
    HostTensor state = HostTensor::filled(f32, {2, 1, 64, 64}, 0);
    HostTensor out(bf16, v.shape);
    gdn(key.view(), key.view(), v.view(), g.view(), beta.view(), state.output(), out.output(), options, {});
    EXPECT_EQ(out.bytes, v.bytes);
    EXPECT_EQ(state[(64 + 7) * 64 + 5], v[7]);
  }
}

TEST(CausalConv1d, PutsTheLastWeightOnTheCurrentToken) {
  const float x[] = {3, 4};
  const float weight[] = {100, 10, 1};
  std::vector<float> state = {1, 2};
  std::vector<float> out(2);
  causal_conv1d({x, f32, {1, 2, 1}}, {weight, f32, {1, 3}}, {state.data(), f32, {1, 1, 2}},
                {out.data(), f32, {1, 2, 1}});
  EXPECT_EQ(out, (std::vector<float>{123, 234}));
  EXPECT_EQ(state, (std::vector<float>{3, 4}));
}

TEST(GdnBackward, PassesTheGradientToTheValueThatItRecalls) {
  HostTensor key = HostTensor::filled(bf16, {1, 1, 1, 64}, 0);
  key.set(5, 1);
  const HostTensor v = HostTensor::normal(bf16, key.shape, 0);
  const HostTensor grad = HostTensor::normal(bf16, key.shape, 1);
  const HostTensor g = HostTensor::filled(f32, {1, 1, 1}, 0);
  const HostTensor beta = HostTensor::filled(f32, g.shape, 1);
  const HostTensor state = HostTensor::filled(f32, {1, 1, 64, 64}, 0);
  HostTensor dq(bf16, key.shape);
  HostTensor dk(bf16, key.shape);
  HostTensor dv(bf16, key.shape);
  HostTensor dg(f32, g.shape);
  HostTensor d_beta(bf16, g.shape);
  GdnGradients gradients = {dq.output(), dk.output(), dv.output(), dg.output(), d_beta.output()};
  const auto run = [&] {
    gdn_backward(grad.view(), key.view(), key.view(), v.view(), g.view(), beta.view(), state.view(), gradients,
                 {.l2norm = false, .scale = 1.0F});
  };
  run();
  EXPECT_EQ(dv.bytes, grad.bytes);
  EXPECT_EQ(state.values(), std::vector<double>(i64{64} * 64));

  gradients.k = dq.output();
  EXPECT_THROW(run(), Error);
  gradients.k = dk.output();
  gradients.a_log = dg.output();
  EXPECT_THROW(run(), Error);
}

TEST(CausalConv1dBackward, CountsTheStateInTheWeightsGradient) {
  const float grad[] = {10, 1};
  const float x[] = {3, 4};
  const float weight[] = {100, 10, 1};
  const float state[] = {1, 2};
  std::vector<float> dx(2);
  std::vector<float> d_weight(3);
  causal_conv1d_backward({grad, f32, {1, 2, 1}}, {x, f32, {1, 2, 1}}, {weight, f32, {1, 3}}, {state, f32, {1, 1, 2}},
                         {{dx.data(), f32, {1, 2, 1}}, {d_weight.data(), f32, {1, 3}}});
  EXPECT_EQ(dx, (std::vector<float>{20, 1}));
  EXPECT_EQ(d_weight, (std::vector<float>{12, 23, 34}));
}

}  // namespace
}  // namespace samebits
