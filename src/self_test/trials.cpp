// The self-test's trials. Their sizes span several tiles and end in a partial one, and take the CPU milliseconds.
#include "self_test/trials.h"

#include <array>

#include "samebits/samebits.h"

namespace samebits::trials {
namespace {

constexpr DType f32 = DType::f32;
constexpr DType e4m3 = DType::e4m3;

// IEEE operations alone, or products whose sums are exact.
constexpr float same_bits = 0;
// FP32 results of the special-function unit, whose last bits differ from the CPU's.
constexpr float approximate = 0x1p-14F;
// Sums that tensor cores round in their own ways, and that may then round to neighbouring BF16 values.
constexpr float rounded = 0x1p-5F;
// Gradients whose 16-bit intermediates are not the CPU's. An H100's arithmetic uses about an eighth of this.
constexpr float reordered = 0x1p-3F;

constexpr i64 tokens = 137;
constexpr i64 width = 136;
constexpr i64 head_dim = 64;
constexpr i64 experts = 4;
constexpr i64 slots = 2;
constexpr Activation swiglu = {.kind = ActivationKind::swiglu};
constexpr Rotary rotary = {.dim = head_dim};

const Dims matrix = {tokens, width};
const Dims rows = {5, 4104};
const Dims gated_rows = {5, 2L * 4104};
const Dims q_heads = {1, tokens, 2, head_dim};
const Dims kv_heads = {1, tokens, 1, head_dim};
const Dims each_head = {1, tokens, 2};
const Dims states = {1, 2, head_dim, head_dim};
const Dims gate_up = {experts, 2 * head_dim, width};
const Dims down = {experts, width, head_dim};
const Dims routes = {tokens, slots};
const Dims results = {tokens, slots, width};

TensorView groups(Tensors& t) { return t.list({0, 3, 3, 100, tokens}); }
Routing routing(Tensors& t) { return {t.indices(routes, experts), t.random(routes, f32)}; }

/// The decay is slow, so that one chunk's state matters in the next.
GdnOptions gates(Tensors& t) { return {.a_log = t.random({2}, f32, -3), .dt_bias = t.random({2}, f32)}; }

template <auto make_call>
Call delta_rule(Tensors& t) {
  return make_call(t.random(kv_heads), t.random(kv_heads), t.random(q_heads), t.random(each_head), t.random(each_head),
                   t.random(states, f32), t.output(q_heads), gates(t));
}

// clang-format off
constexpr Trial table[] = {
    {"gemm", same_bits, [](Tensors& t) {
       return gemm_call(t.random(matrix), t.random({264, width}), t.output({tokens, 264}, f32),
                        {.bias = t.random({264})});
     }},
    {"grouped_gemm", same_bits, [](Tensors& t) {
       return grouped_gemm_call(t.random(matrix), t.random({experts, width, width}), {groups(t)},
                                t.output(matrix, f32));
     }},
    {"grouped_gemm_weight_backward", same_bits, [](Tensors& t) {
       return grouped_gemm_weight_backward_call(t.random(matrix), t.random(matrix), groups(t),
                                                t.output({experts, width, width}, f32));
     }},
    {"merged_gemm", same_bits, [](Tensors& t) {
       const std::array<GemmPart, 2> parts = {{{t.random({128, width})}, {t.random({128, width})}}};
       return merged_gemm_call(t.random(matrix), parts, t.output({tokens, 128}), {.activation = swiglu});
     }},

    {"moe", rounded, [](Tensors& t) {
       return moe_call(t.random(matrix), {t.random(gate_up), t.random(down)}, routing(t), t.output(matrix));
     }},
    {"moe_backward", rounded, [](Tensors& t) {
       return moe_backward_call(t.random(matrix), t.random({tokens * slots, 2 * head_dim}),
                                {t.random(gate_up), t.random(down)}, routing(t),
                                {t.output(matrix), t.output(routes, f32), t.output(gate_up), t.output(down)},
                                {.x = t.random(matrix)});
     }},
    {"moe_sum", same_bits, [](Tensors& t) {
       return moe_sum_call(t.random(results), t.random(routes, f32), t.output(matrix, f32));
     }},
    {"moe_sum_backward", same_bits, [](Tensors& t) {
       return moe_sum_backward_call(t.random(matrix), t.random(results), t.random(routes, f32), t.output(results),
                                    t.output(routes, f32));
     }},
    {"route", same_bits, [](Tensors& t) {
       return route_call(t.random(matrix), t.output(routes, f32), t.output(routes, DType::i32));
     }},
    {"route_backward", same_bits, [](Tensors& t) {
       return route_backward_call(t.random(routes, f32), t.random(matrix), t.indices(routes, width),
                                  t.output(matrix, f32));
     }},

    {"attention", rounded, [](Tensors& t) {
       return attention_call(t.random(q_heads), t.random(kv_heads), t.random(kv_heads), t.output(q_heads),
                             {.causal = true, .scale = 0.5F});
     }},
    {"attention_backward", reordered, [](Tensors& t) {
       return attention_backward_call(
           {t.random(q_heads)},
           {t.random(q_heads), t.random(kv_heads), t.random(kv_heads), t.random(q_heads), t.random(each_head, f32, 4)},
           {t.output(q_heads), t.output(kv_heads), t.output(kv_heads)}, {.causal = true});
     }},
    {"rope", same_bits, [](Tensors& t) {
       return rope_call(t.random(q_heads), t.random(kv_heads), t.indices({1, tokens}, 1000), rotary, t.output(q_heads),
                        {.k_out = t.output(kv_heads)});
     }},
    {"rope_backward", same_bits, [](Tensors& t) {
       return rope_backward_call(t.random(q_heads), t.random(kv_heads), t.indices({1, tokens}, 1000), rotary,
                                 t.output(q_heads), t.output(kv_heads));
     }},

    {"gdn_decode", same_bits, delta_rule<gdn_decode_call>},
    {"gdn_prefill", rounded, delta_rule<gdn_prefill_call>},
    {"gdn_backward", reordered, [](Tensors& t) {
       return gdn_backward_call(t.random(q_heads), t.random(kv_heads), t.random(kv_heads), t.random(q_heads),
                                t.random(each_head), t.random(each_head), t.random(states, f32),
                                {t.output(kv_heads), t.output(kv_heads), t.output(q_heads), t.output(each_head),
                                 t.output(each_head), t.output({2}, f32), t.output({2}, f32)},
                                gates(t));
     }},
    {"causal_conv1d", same_bits, [](Tensors& t) {
       return causal_conv1d_call(t.random({1, tokens, width}), t.random({width, 4}), t.random({1, width, 3}),
                                 t.output({1, tokens, width}), {.activation = {ActivationKind::silu}});
     }},
    {"causal_conv1d_backward", rounded, [](Tensors& t) {
       return causal_conv1d_backward_call(t.random({1, tokens, width}), t.random({1, tokens, width}),
                                          t.random({width, 4}), t.random({1, width, 3}),
                                          {t.output({1, tokens, width}), t.output({width, 4})},
                                          {.activation = {ActivationKind::silu}});
     }},

    {"rms_norm", same_bits, [](Tensors& t) {
       return rms_norm_call(t.random(rows), t.output(rows, f32), {.weight = t.random({rows[1]})});
     }},
    {"rms_norm_backward", approximate, [](Tensors& t) {
       return rms_norm_backward_call(t.random(rows), t.random(rows), t.output(rows, f32),
                                     {.weight = t.random({rows[1]}), .grad_weight = t.output({rows[1]}, f32)});
     }},
    {"activation", same_bits, [](Tensors& t) {
       return activation_call(t.random(gated_rows), t.output(rows, f32), swiglu);
     }},
    {"activation_backward", same_bits, [](Tensors& t) {
       return activation_backward_call(t.random(rows), t.random(gated_rows), t.output(gated_rows, f32), swiglu);
     }},
    {"softmax", same_bits, [](Tensors& t) { return softmax_call(t.random(rows), t.output(rows, f32)); }},
    {"softmax_backward", approximate, [](Tensors& t) {
       return softmax_backward_call(t.random(rows), t.random(rows), t.output(rows, f32));
     }},
    {"log_softmax", same_bits, [](Tensors& t) { return log_softmax_call(t.random(rows), t.output(rows, f32)); }},
    {"log_softmax_backward", approximate, [](Tensors& t) {
       return log_softmax_backward_call(t.random(rows), t.random(rows), t.output(rows, f32));
     }},
    {"top_k", same_bits, [](Tensors& t) {
       return top_k_call(t.random(rows), 40, t.output({rows[0], 40}), t.output({rows[0], 40}, DType::i32));
     }},
    {"sample", same_bits, [](Tensors& t) {
       return sample_call(t.random(rows), i64{1}, t.indices({rows[0]}, 100), t.output({rows[0]}, DType::i32),
                          {.top_k = i64{1000}, .top_p = 0.9F, .logprobs = t.output({rows[0]}, f32)});
     }},

    {"embedding", same_bits, [](Tensors& t) {
       return embedding_call(t.indices({tokens}, 50), t.random({50, width}), t.output(matrix));
     }},
    {"embedding_backward", same_bits, [](Tensors& t) {
       return embedding_backward_call(t.random(matrix), t.indices({tokens}, 50), t.output({50, width}, f32));
     }},
    {"quantize", same_bits, [](Tensors& t) {
       return quantize_call(t.random(matrix), t.output(matrix, e4m3), t.output({tokens, 2}, f32),
                            {.format = Format::fp8_1x128});
     }},
    {"dequantize", same_bits, [](Tensors& t) {
       return dequantize_call({t.random(matrix, e4m3), t.random({tokens, 2}, f32, 2), Format::fp8_1x128},
                              t.output(matrix, f32));
     }},
    {"scan", same_bits, [](Tensors& t) { return scan_call(t.random({2, 30000}, f32), t.output({2, 30000}, f32)); }},
};
// clang-format on

}  // namespace

std::span<const Trial> all() { return table; }

}  // namespace samebits::trials
