"""The gradients of a layer of experts."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import GPT_OSS, activation_name, assert_as_accurate, drawn, gradients, stock_gemm
from samebits import reference
from samebits.torch_ops.straight_through import straight_through
from support import BF16, F16, F32, assert_same_bits, normal

MATRICES = "w_gate_up", "w_down"


def example_calls(new, rows):
    arguments = {"grad": new(rows, 64), "preactivation": new(2 * rows, 48), "expert_weights": new(rows, 2)}
    arguments["expert_ids"] = (new(rows, 2) * 9).long() % 3 - 1
    matrices = {"w_gate_up": new(2, 48, 64), "w_down": new(2, 64, 24)}
    others = {"transposed": True, "needs_w_gate_up": False, "needs_biases": True, "down_bias": new(2, 64)}
    return {
        "moe_backward": arguments | matrices | {"x": new(rows, 64)},
        "moe_backward biases": arguments | {name: w.mT for name, w in matrices.items()} | others,
    }


def layer(device, dtype=BF16, tokens=70, width=72, intermediate=40, halves=2, experts=5, top_k=3):
    """The inputs that have gradients, and the ids. Expert 1 has no tokens, and some slots are skipped."""
    shapes = {"x": (tokens, width), "expert_weights": (tokens, top_k)}
    shapes |= {"w_gate_up": (experts, halves * intermediate, width), "w_down": (experts, width, intermediate)}
    shapes |= {"gate_up_bias": (experts, halves * intermediate), "down_bias": (experts, width)}
    ids = normal((tokens, experts), device, 9).argsort()[:, :top_k]
    return drawn(shapes, dtype, device, dict.fromkeys(MATRICES, width**-0.5)), ids.masked_fill(ids == 1, -1)


def stock_moe(x, w_gate_up, w_down, expert_ids, expert_weights, activation, gate_up_bias, down_bias):
    out = torch.zeros_like(x)
    for expert in range(len(w_down)):
        tokens, slots = torch.where(expert_ids == expert)
        hidden = stock_gemm(x[tokens], w_gate_up[expert], bias=gate_up_bias[expert], activation=activation)
        results = stock_gemm(hidden, w_down[expert], bias=down_bias[expert])
        out = out.index_add(0, tokens, results * expert_weights[tokens, slots, None])
    return out


@pytest.mark.parametrize(
    ("activation", "dtype", "shape"),
    [
        pytest.param("swiglu", BF16, {"intermediate": 264}, marks=pytest.mark.sanitize),
        pytest.param(GPT_OSS, BF16, {"width": 67, "intermediate": 37}, marks=pytest.mark.sanitize),
        ("geglu_tanh", F16, {}),
        ("gelu", BF16, {"halves": 1}),
        (None, F16, {"halves": 1}),
    ],
    ids=lambda value: activation_name(value) if not isinstance(value, dict) else "",
)
def test_as_accurate_as_pytorch(activation, dtype, shape, device):
    inputs, ids = layer(device, dtype, **shape)
    assert_as_accurate(sb.moe, reference.moe, stock_moe, inputs, expert_ids=ids, activation=activation)


def test_an_expert_without_tokens_and_a_skipped_slot_have_zeros(device):
    inputs, ids = layer(device)
    clean = gradients(sb.moe, inputs, expert_ids=ids)
    inputs["expert_weights"][ids < 0] = torch.nan
    for name in (*MATRICES, "gate_up_bias", "down_bias"):
        inputs[name][1] = torch.nan
        assert not clean[name][1].any()
    assert not clean["expert_weights"][ids < 0].any()
    assert_same_bits(tuple(gradients(sb.moe, inputs, expert_ids=ids).values()), tuple(clean.values()))


@pytest.mark.parametrize("shape", [{"tokens": 0}, {"top_k": 0}, {"intermediate": 0}, {"tokens": 1}], ids=str)
def test_empty_and_tiny_layers(shape, device):
    inputs, ids = layer(device, **shape)
    got, wanted = (gradients(each, inputs, expert_ids=ids, activation="swiglu") for each in (sb.moe, stock_moe))
    torch.testing.assert_close(got, wanted, atol=0.3, rtol=0.05)


def test_a_token_has_its_gradients_alone(device):
    (inputs, ids), grad = layer(device), normal((70, 72), device, 5)
    whole, rows = gradients(sb.moe, inputs, grad, expert_ids=ids, out_dtype=F32), slice(33, 34)
    own = {name: inputs[name][rows] for name in ("x", "expert_weights")}
    alone = gradients(sb.moe, inputs | own, grad[rows], expert_ids=ids[rows], out_dtype=F32)
    assert_same_bits(tuple(alone[name] for name in own), tuple(whole[name][rows] for name in own))


def test_transposed_or_frozen_weights_change_no_bits(device):
    inputs, ids = layer(device)
    expected = gradients(sb.moe, inputs, expert_ids=ids)
    got = gradients(sb.moe, inputs | {name: inputs[name].mT.contiguous().mT for name in MATRICES}, expert_ids=ids)
    assert_same_bits(tuple(got.values()), tuple(expected.values()))
    assert all(got[name].mT.is_contiguous() for name in MATRICES)
    x = {"x": inputs.pop("x")}
    assert_same_bits(gradients(sb.moe, x, expert_ids=ids, **inputs)["x"], expected["x"])


def test_a_quantized_layer_passes_gradients_straight_through(device):
    inputs, ids = layer(device, tokens=20, width=128, intermediate=128)
    options = {name: sb.quantize(inputs.pop(name), "fp8_128x128") for name in MATRICES} | {"expert_ids": ids}

    def quantized(x, **others):
        return straight_through(sb.moe, x, sb.quantize(x.detach(), "fp8_1x128"), **others)

    got, wanted = gradients(quantized, inputs, **options), gradients(reference.moe, inputs, **options)
    assert_same_bits(got["out"], quantized(**inputs, **options))
    for name in inputs:
        assert (got[name] - wanted[name]).norm() < 0.05 * wanted[name].norm(), name


def routed_layer(x, router, **weights):
    shares, ids = sb.route(sb.gemm(x, router, out_dtype=F32), 2)
    return sb.moe(x, expert_ids=ids, expert_weights=shares, **weights)


def test_a_compiled_layer_with_its_router_has_the_same_gradients():
    inputs, _ = layer("cpu", tokens=9)
    del inputs["expert_weights"]
    inputs["router"] = normal((5, 72), "cpu", 7).bfloat16() / 8
    compiled = torch.compile(routed_layer, backend="aot_eager", fullgraph=True)
    got, wanted = (tuple(gradients(each, inputs).values()) for each in (compiled, routed_layer))
    torch.compiler.reset()
    assert_same_bits(got, wanted)


@pytest.mark.gpu
def test_the_gpu_has_the_bits_of_the_cpu():
    inputs, ids = layer("cpu", intermediate=296)
    expected = gradients(sb.moe, inputs, expert_ids=ids, activation=GPT_OSS)
    got = gradients(sb.moe, {name: x.cuda() for name, x in inputs.items()}, expert_ids=ids.cuda(), activation=GPT_OSS)
    assert_same_bits(tuple(got.values()), tuple(expected.values()))


@pytest.mark.gpu
def test_the_same_bits_on_any_number_of_sms_and_beside_a_busy_stream():
    inputs, ids = layer("cuda", tokens=3000, width=512, intermediate=256, experts=16, top_k=4)
    grad, load, busy = normal((3000, 512), "cuda", 5), normal((4096, 4096), "cuda", 6).bfloat16(), torch.cuda.Stream()
    expected = tuple(gradients(sb.moe, inputs, grad, expert_ids=ids).values())
    for sms in (0, 1, 7, 50) * 5:
        with torch.cuda.stream(busy):
            sb.gemm(load, load, tuning=sb.Tuning(max_sms=100))
        got = gradients(sb.moe, inputs, grad, expert_ids=ids, tuning=sb.Tuning(max_sms=sms))
        assert_same_bits(tuple(got.values()), expected, f"on {sms} SMs")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": torch.zeros(3, 64)}, "grad has type"),
        ({"grad": torch.zeros(3, 0, dtype=BF16)}, "H from 1"),
        ({"preactivation": torch.zeros(3, 48, dtype=BF16)}, "preactivation has shape"),
        ({"w_down": torch.zeros(2, 64, 24, dtype=F16)}, "w_down has type"),
        ({"transposed": True}, "w_gate_up has shape"),
        ({"x": None}, "x is missing"),
        ({"down_bias": torch.zeros(64)}, "down_bias has shape"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = example_calls(lambda *shape: torch.zeros(shape, dtype=BF16), 3)["moe_backward"]
    with pytest.raises((TypeError, ValueError), match=message):
        sb.moe_backward(**arguments | changes)
