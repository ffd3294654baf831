"""`mlp` has the bits of its two products, and keeps less for its gradients."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import (
    GPT_OSS,
    activation_name,
    assert_as_accurate,
    drawn,
    gradients,
    stock_activation,
    stock_gemm,
)
from support import BF16, F32, assert_same_bits

SHAPES = {"x": (70, 72), "w_gate": (128, 72), "w_up": (128, 72), "w_down": (136, 128), "residual": (70, 136)}
SHAPES |= {"gate_bias": (128,), "up_bias": (128,), "down_bias": (136,)}
SMALL_WEIGHTS = dict.fromkeys(("w_gate", "w_up", "w_down"), 1 / 8)


def example_calls(new, rows):
    return {"mlp": {"x": new(rows, 64), "w_gate": new(32, 64), "w_up": new(32, 64), "w_down": new(16, 32)}}


def stock_mlp(x, w_gate, w_up, w_down, activation, gate_bias, down_bias, residual, up_bias=None):
    both = [stock_gemm(x, w, bias=bias) for w, bias in ((w_gate, gate_bias), (w_up, up_bias)) if w is not None]
    return stock_gemm(stock_activation(torch.cat(both, -1), activation), w_down, bias=down_bias, residual=residual)


def test_the_bits_of_two_products(device):
    x, gate, up, down, residual, *biases = drawn(SHAPES, BF16, device, SMALL_WEIGHTS).values()
    down = sb.quantize(down, "mxfp4")
    hidden = sb.merged_gemm(x, gate, up, first_bias=biases[0], second_bias=biases[1], activation="swiglu")
    options = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    got = sb.mlp(x, gate, up, down, **options, residual=residual, out_dtype=F32)
    assert_same_bits(got, sb.gemm(hidden, down, bias=biases[2], residual=residual, out_dtype=F32))


@pytest.mark.parametrize("activation", ["swiglu", "gelu", GPT_OSS], ids=activation_name)
def test_as_accurate_as_pytorch(activation, device):
    shapes, options = dict(SHAPES), {"activation": activation}
    if activation != "swiglu":
        options["w_up"] = None
        del shapes["w_up"], shapes["up_bias"]
        shapes["w_down"] = 136, 64 if activation is GPT_OSS else 128
    assert_as_accurate(sb.mlp, stock_mlp, stock_mlp, drawn(shapes, BF16, device, SMALL_WEIGHTS), **options)


def test_the_hidden_activations_are_not_kept_and_compiling_changes_no_bits():
    inputs, saved = drawn(SHAPES, BF16, "cpu", SMALL_WEIGHTS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        expected = gradients(sb.mlp, inputs)
    assert sorted(shape for shape in saved if shape[0] == 70) == [(70, 72), (70, 256)]
    got = gradients(torch.compile(sb.mlp, backend="aot_eager", fullgraph=True), inputs)
    torch.compiler.reset()
    assert_same_bits(tuple(got.values()), tuple(expected.values()))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_up": None, "w_down": torch.zeros(136, 64, dtype=BF16)}, "up_bias is given"),
        ({"x": torch.zeros(1, 70, 72, dtype=BF16)}, "must be matrices"),
        ({"activation": None}, "needs one"),
        ({"w_down": torch.zeros(136, 64, dtype=BF16)}, "same K"),
    ],
)
def test_bad_input_is_named(changes, message, requires_grad):
    inputs = drawn(SHAPES, BF16, "cpu")
    inputs["w_gate"].requires_grad_(requires_grad)
    with pytest.raises(ValueError, match=message):
        sb.mlp(**inputs | changes)
