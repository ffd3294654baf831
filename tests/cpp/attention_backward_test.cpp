// What only a C++ caller can ask of attention's backward pass. The Python tests check its results.
#include <gmock/gmock.h>

#include "samebits/attention.h"
#include "support/host_tensor.h"
#include "support/refusal.h"

namespace samebits {
namespace {

using DType::bf16, DType::f32;
using test::fails;
using test::HostTensor;
using test::slice;
using enum Error::Kind;

/// Two query heads, a key head and a value head, side by side as one projection leaves them.
class AttentionBackward : public testing::Test {
 protected:
  static constexpr i64 tokens = 9;
  static constexpr i64 dim = 8;

  void SetUp() override { attention(saved.q, saved.k, saved.v, out.output(), {.causal = true, .lse = lse.output()}); }

  static AttentionInputGradients parts_of(HostTensor& tensor) {
    return {slice(tensor.output(), 2, 0, 2), slice(tensor.output(), 2, 2, 1), slice(tensor.output(), 2, 3, 1)};
  }

  HostTensor merged = HostTensor::normal(bf16, {1, tokens, 4, dim}, 1);
  HostTensor grad = HostTensor::normal(bf16, {1, tokens, 2, dim}, 2);
  HostTensor out = {bf16, grad.shape};
  HostTensor lse = {f32, {1, tokens, 2}};
  HostTensor grad_merged = {bf16, merged.shape};
  AttentionSaved saved = {parts_of(merged).q, parts_of(merged).k, parts_of(merged).v, out.view(), lse.view()};
};

TEST_F(AttentionBackward, WritesViewsOfOneGradient) {
  HostTensor q(bf16, saved.q.shape);
  HostTensor k(bf16, saved.k.shape);
  HostTensor v(bf16, saved.v.shape);
  attention_backward({grad.view()}, saved, {q.output(), k.output(), v.output()}, {.causal = true});
  attention_backward({grad.view()}, saved, parts_of(grad_merged), {.causal = true});

  std::vector<double> expected;
  for (i64 token = 0; token < tokens; ++token) {
    for (const HostTensor* part : {&q, &k, &v}) {
      const i64 width = part->size() / tokens;
      for (i64 i = 0; i < width; ++i) expected.push_back((*part)[token * width + i]);
    }
  }
  EXPECT_FALSE(q.untouched());
  EXPECT_EQ(grad_merged.values(), expected);
}

TEST_F(AttentionBackward, RefusesBadInputAndLeavesGradientsUntouched) {
  const AttentionInputGradients parts = parts_of(grad_merged);
  const auto with = [&](const AttentionInputGradients& gradients, const AttentionOptions& options = {}) {
    return [=, this] { attention_backward({grad.view()}, saved, gradients, options); };
  };
  const int page = 0;
  EXPECT_THAT(with(parts, {.page_table = TensorView(&page, DType::i32, {1, 1})}), fails(unsupported, "paged cache"));
  EXPECT_THAT(with(parts, {.out_scale = 2.0F}), fails(unsupported, "out_scale"));
  EXPECT_THAT(with(parts, {.sinks = TensorView(grad.bytes.data(), bf16, {2})}), fails(value, "grad_sinks"));
  EXPECT_THAT(with({parts.k, parts.k, parts.v}), fails(value, "grad_q has shape"));
  EXPECT_THAT(with({parts.q, parts.k, parts.k}), fails(value, "grad_v", "overlaps grad_k"));
  EXPECT_THAT(with({grad.output(), parts.k, parts.v}), fails(value, "grad_q", "overlaps grad"));
  EXPECT_TRUE(grad_merged.untouched());
}

}  // namespace
}  // namespace samebits
