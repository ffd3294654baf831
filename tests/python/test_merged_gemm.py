"""`merged_gemm` has the bits of a `gemm` for each matrix."""

import dataclasses

import pytest
import torch

import samebits as sb
from emulation import real_cpu
from gemm_support import comparable
from samebits.nn.weights import INPUT_FORMATS
from support import BF16, F32, Guarded, assert_same_bits, laid_out, moved, normal

BIASES = "first_bias", "second_bias", "third_bias"
each_format = pytest.mark.parametrize("format", [None, *INPUT_FORMATS])


def example_calls(new, rows):
    two = {"a": new(rows, 64), "first": new(32, 64), "second": new(32, 64)}
    return {
        "merged_gemm": two | {"third": new(8, 64), "second_bias": new(32)},
        "merged_gemm out": two | {"activation": "swiglu", "out": new(rows, 32)},
    }


def operands(device, format, m, ns, k=384):
    """Each matrix has a magnitude of its own, and so other scales."""
    a, matrices = (
        normal((m, k), "cpu", 0).to(BF16),
        [(normal((n, k), "cpu", i + 1) * 0.03 * 3**i).to(BF16) for i, n in enumerate(ns)],
    )
    if format:
        a = sb.quantize(a, INPUT_FORMATS[format]) if INPUT_FORMATS[format] else a
        matrices = [sb.quantize(matrix, format) for matrix in matrices]
        a, *matrices = map(comparable, (a, *matrices)) if INPUT_FORMATS[format] else (a, *matrices)
    return moved(a, device), [moved(x, device) for x in matrices], [normal((n,), device, n).to(BF16) for n in ns]


@real_cpu()
def apart(a, matrices, biases):
    """In FP32, from the CPU."""
    parts = zip(matrices, biases, strict=True)
    return torch.cat(
        [sb.gemm(moved(a, "cpu"), moved(b, "cpu"), bias=moved(x, "cpu"), out_dtype=F32) for b, x in parts], 1
    )


@each_format
@pytest.mark.parametrize("m", [1, pytest.param(150, marks=pytest.mark.sanitize)])
def test_three_matrices_side_by_side(m, format, device):
    a, matrices, biases = operands(device, format, m, (520, 128, 72))
    biases[1], out = None, Guarded((m, 720), BF16, device, "padded")
    sb.merged_gemm(a, *matrices, **dict(zip(BIASES, biases, strict=True)), out=out.tensor)
    assert_same_bits(out.tensor, apart(a, matrices, biases).to(BF16))
    out.assert_guards_intact()


@each_format
@pytest.mark.parametrize("m", [1, pytest.param(150, marks=pytest.mark.sanitize)])
def test_gates_and_up_values(m, format, device):
    a, (gates, up), biases = operands(device, format, m, (200, 200))
    if format:
        up = dataclasses.replace(up, scale=laid_out(up.scale, "transposed"))
    out = sb.merged_gemm(a, gates, up, first_bias=biases[0], second_bias=-biases[1], activation="swiglu")
    assert_same_bits(out, sb.activation(apart(a, (gates, up), (biases[0], -biases[1])), "swiglu", out_dtype=BF16))


@pytest.mark.parametrize(("ns", "k"), [((5, 3), 33), ((64, 0, 64), 64), ((64, 64), 0)])
def test_odd_and_empty_sizes(ns, k, device):
    a, matrices, biases = operands(device, None, 3, ns, k)
    out = sb.merged_gemm(a, *matrices, **dict(zip(BIASES, biases, strict=False)), out_dtype=F32)
    assert_same_bits(out, apart(a, matrices, biases))


def test_formats_may_differ_without_a_gate(device):
    a, (first, second), _ = operands(device, None, 3, (64, 64))
    matrices = first, sb.quantize(second, "nvfp4")
    assert_same_bits(sb.merged_gemm(a, *matrices), apart(a, matrices, (None, None)).to(BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 32, 200, 2048])
@pytest.mark.parametrize("max_sms", [0, 2, 7])
def test_a_models_projections_on_any_sms(m, max_sms):
    a, matrices, _ = operands("cuda", None, m, (4096, 1024, 1024), 512)
    out = sb.merged_gemm(a, *matrices, tuning=sb.Tuning(max_sms=max_sms))
    assert_same_bits(out, sb.gemm(a, torch.cat(matrices)))


@pytest.mark.parametrize(
    ("ns", "options", "message"),
    [
        ((8, 16), {"activation": "swiglu"}, "must be alike"),
        ((8, 8, 8), {"activation": "swiglu"}, "needs two parts"),
        ((8, 8), {"activation": sb.Activation("swiglu", interleaved=True)}, "no interleaving"),
        ((8, 8), {"activation": "swiglu", "first_bias": torch.zeros(8)}, "only one part has a bias"),
        ((8, 8), {"third_bias": torch.zeros(8)}, "needs a third matrix"),
        ((8, 8), {"second_bias": torch.zeros(9)}, "second_bias"),
        ((8, 8), {"third": torch.zeros(8, 7, dtype=BF16)}, "with third as b"),
        ((8, 8), {"out": torch.zeros(2, 8, dtype=BF16)}, "out has shape"),
    ],
)
def test_bad_input_is_named(ns, options, message):
    a, matrices, _ = operands("cpu", None, 2, ns)
    with pytest.raises(ValueError, match=message):
        sb.merged_gemm(a, *matrices, **options)
