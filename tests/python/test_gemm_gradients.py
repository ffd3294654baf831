"""Autograd through `gemm`, `merged_gemm` and `grouped_gemm`."""

import functools
import itertools

import pytest
import torch

import samebits as sb
from gemm_gradient_support import (
    ACTIVATIONS,
    GPT_OSS,
    activation_name,
    assert_as_accurate,
    drawn,
    gradients,
    stock_activation,
    stock_gemm,
)
from gemm_support import CLUSTERS, nearest_tile, product
from samebits import reference
from samebits.ops.registry import NoGradientError
from samebits.torch_ops.straight_through import straight_through
from support import BF16, E4M3, F16, F32, LAYOUTS, assert_same_bits, indices, laid_out, name, normal

LAYER = {"a": (70, 72), "b": (272, 72), "bias": (272,)}
SMALL_WEIGHTS = dict.fromkeys(("b", "first", "second", "third"), 1 / 8)
OFFSETS = 2, 2, 5, 5, 5, 135, 135


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=activation_name)
def test_every_activation_is_as_accurate_as_pytorch(activation, device):
    inputs = drawn(LAYER, BF16, device, SMALL_WEIGHTS)
    assert_as_accurate(sb.gemm, reference.gemm, stock_gemm, inputs, activation=activation)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
@pytest.mark.parametrize(
    ("a", "b", "residual"),
    [
        ((2, 3, 21, 40), (136, 40), (136,)),
        ((2, 1, 21, 40), (3, 136, 40), (3, 1, 136)),
        ((21, 40), (2, 136, 40), (2, 21, 136)),
        ((2, 2, 2, 21, 41), (2, 2, 2, 137, 41), (21, 137)),
    ],
    ids=["shared_b", "both_broadcast", "shared_a", "odd"],
)
def test_broadcast_inputs_sum_their_gradients(a, b, residual, dtype, device):
    inputs = drawn({"a": a, "b": b, "bias": b[-2:-1], "residual": residual}, dtype, device)
    assert_as_accurate(sb.gemm, reference.gemm, stock_gemm, inputs, alpha=0.3)


def test_an_fp32_result_and_fp32_terms(device):
    inputs = drawn(LAYER, BF16, device) | drawn({"bias": (272,), "residual": (70, 272)}, F32, device)
    grad = normal((70, 272), device, 5)
    got = gradients(sb.gemm, inputs, grad, out_dtype=F32)
    assert_same_bits(got["residual"], grad)
    assert_same_bits(got["b"], sb.gemm(grad.bfloat16().mT.contiguous(), inputs["a"].mT.contiguous()))
    torch.testing.assert_close(got["bias"], grad.bfloat16().float().sum(0))


def stock_merged(a, first, second, third=None, activation=None, **biases):
    parts = {"first": first, "second": second, "third": third}
    outs = [stock_gemm(a, b, bias=biases.get(f"{key}_bias")) for key, b in parts.items() if b is not None]
    return stock_activation(torch.cat(outs, -1), activation)


@pytest.mark.parametrize(
    ("widths", "activation"),
    [((192, 64, 128), None), ((136, 24, 129), None), ((128, 128), "swiglu"), ((136, 136), "geglu"), ((136, 9), "silu")],
)
def test_merged_matrices(widths, activation, device):
    shapes = {"a": (70, 72)} | {key: (n, 72) for key, n in zip(("first", "second", "third"), widths, strict=False)}
    shapes |= {"first_bias": widths[:1]} | ({"second_bias": widths[1:]} if len(set(widths)) == 1 else {})
    inputs = drawn(shapes, BF16, device, SMALL_WEIGHTS)
    assert_as_accurate(sb.merged_gemm, reference.merged_gemm, stock_merged, inputs, activation=activation)


def stock_grouped(a, b, offsets, bias, residual, **options):
    groups = [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]
    biases = bias.expand(len(groups), -1)
    inside = torch.cat([stock_gemm(a[rows], b[g], bias=biases[g], **options) for g, rows in enumerate(groups)])
    inside = inside + residual.expand(len(a), -1)[groups[0].start : groups[-1].stop]
    return torch.nn.functional.pad(inside, (0, 0, groups[0].start, len(a) - groups[-1].stop))


@pytest.mark.parametrize(
    ("bias", "residual", "activation"), [((6, 272), (140, 136), GPT_OSS), ((272,), (272,), None)], ids=["own", "shared"]
)
def test_groups(bias, residual, activation, device):
    inputs = drawn({"a": (140, 72), "b": (6, 272, 72), "bias": bias, "residual": residual}, BF16, device, SMALL_WEIGHTS)
    options = {"offsets": indices(OFFSETS, device), "alpha": 0.7, "activation": activation}
    assert_as_accurate(sb.grouped_gemm, reference.grouped_gemm, stock_grouped, inputs, **options)


def test_nan_outside_the_groups_reaches_no_gradient(device):
    inputs = drawn({"a": (140, 72), "b": (6, 64, 72), "bias": (64,), "residual": (140, 32)}, BF16, device)
    grad, options = normal((140, 32), device, 5), {"offsets": indices(OFFSETS, device), "activation": "swiglu"}
    clean = gradients(sb.grouped_gemm, inputs, grad, **options)
    for x in inputs["a"], grad:
        x[:2] = x[135:] = torch.nan
    assert_same_bits(tuple(gradients(sb.grouped_gemm, inputs, grad, **options).values()), tuple(clean.values()))
    assert not clean["b"][[0, 2, 3, 5]].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bits(layout, device):
    inputs, grad = drawn(LAYER, BF16, device), normal((70, 272), device, 5).bfloat16()
    expected = gradients(sb.gemm, inputs, grad)
    got = gradients(sb.gemm, {key: laid_out(x, layout) for key, x in inputs.items()}, laid_out(grad, layout))
    assert_same_bits(tuple(got.values()), tuple(expected.values()))
    assert got["b"].stride(-2 if layout == "transposed" else -1) == 1


def test_a_token_has_its_gradient_alone_and_on_any_number_of_sms(device):
    inputs, grad = drawn(LAYER | {"a": (300, 72)}, BF16, device, SMALL_WEIGHTS), normal((300, 136), device, 5)
    whole = gradients(sb.gemm, inputs, grad, activation="swiglu")
    alone = gradients(sb.gemm, inputs | {"a": inputs["a"][131:132]}, grad[131:132], activation="swiglu")
    assert_same_bits(alone["a"], whole["a"][131:132])
    few = gradients(sb.gemm, inputs, grad, activation="swiglu", tuning=sb.Tuning(max_sms=3))
    assert_same_bits(tuple(few.values()), tuple(whole.values()))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 8), (5, 0, 8), (5, 16, 0), (1, 2, 1)])
def test_empty_and_tiny_shapes(m, n, k, device):
    inputs = drawn({"a": (m, k), "b": (n, k), "bias": (n,)}, BF16, device)
    got, wanted = (gradients(function, inputs, activation="swiglu") for function in (sb.gemm, stock_gemm))
    torch.testing.assert_close(got, wanted, atol=0.05, rtol=0.05)


@pytest.mark.sanitize
@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=name)
def test_a_weights_gradient_accumulates_in_place(out_dtype, device):
    grad, x, total = drawn({"grad": (1100, 200), "x": (1100, 264), "total": (200, 264)}, BF16, device).values()
    total = total.to(out_dtype)
    expected = (sb.gemm(grad.mT.contiguous(), x.mT.contiguous(), out_dtype=F32) + total).to(out_dtype)
    assert_same_bits(sb.gemm(grad.mT, x.mT, residual=total, out=total), expected)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_no_operand_of_a_backward_product_is_copied(arch):
    grad, x, weight = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((99, 64), (99, 32), (64, 32)))
    planned = sb.runtime.plan(lambda: (sb.gemm(grad, weight.mT), sb.gemm(grad.mT, x.mT)), arch=arch)
    assert {kernel.name.split("_")[0] for kernel in planned.kernels} == {"gemm"}


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", CLUSTERS[:5], ids=name)
@pytest.mark.parametrize("tile", [(192, 128), (128, 256), (128, 192), (128, 64), (64, 128), (64, 64)], ids=name)
def test_every_tile_of_a_weights_gradient_has_the_same_bits(tile, cluster):
    tile = nearest_tile(product(BF16, BF16, transposed=True), tile)
    grad, x = drawn({"grad": (2, 333, 712), "x": (2, 333, 584)}, BF16, "cuda").values()
    tuning = sb.Tuning(block_m=tile[0], block_n=tile[1], cluster_m=cluster[0], cluster_n=cluster[1], max_sms=12)
    assert_same_bits(sb.gemm(grad.mT, x.mT, tuning=tuning), sb.gemm(grad.mT.contiguous(), x.mT.contiguous()))


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128", "mxfp4", "nvfp4"])
def test_quantized_weights_pass_the_gradient_of_their_values(format, device):
    a, b = drawn({"a": (9, 128), "b": (256, 128)}, BF16, device).values()
    b = sb.quantize(b, format)
    got = gradients(sb.gemm, {"a": a}, b=b)
    assert_same_bits(got["a"], gradients(sb.gemm, {"a": a}, b=b.dequantize(out_dtype=BF16))["a"])


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_experts_may_have_a_scale_each(format, device):
    a, b = drawn({"a": (9, 64), "b": (2, 32, 64)}, BF16, device).values()
    b, scales = sb.quantize(b, format), torch.tensor([0.003, 0.007], device=device)
    b = (
        sb.Quantized(b.data, scales, format)
        if format == "fp8_tensor"
        else sb.Quantized(b.data, b.scale, format, global_scale=scales)
    )
    options = {"b": b, "offsets": indices((0, 4, 9), device)}
    got, wanted = (
        gradients(sb.grouped_gemm, {"a": a}, **options),
        gradients(reference.grouped_gemm, {"a": a}, **options),
    )
    assert (got["a"] - wanted["a"]).norm() < 6e-3 * wanted["a"].norm()


def quantized_layer(a, bias, b):
    return straight_through(sb.gemm, a, sb.quantize(a.detach(), "fp8_row"), b, bias=bias, activation="swiglu")


def test_quantizing_the_input_counts_as_the_identity(device):
    inputs = drawn(LAYER, BF16, device, SMALL_WEIGHTS)
    b, quantized = sb.quantize(inputs.pop("b"), "fp8_row"), sb.quantize(inputs["a"], "fp8_row")
    got = gradients(quantized_layer, inputs, b=b)
    assert_same_bits(got["out"], sb.gemm(quantized, b, bias=inputs["bias"], activation="swiglu"))
    wanted = gradients(reference.gemm, inputs | {"a": reference.values(quantized)}, b=b, activation="swiglu")
    for key in inputs:
        assert (got[key] - wanted[key]).norm() < 8e-3 * wanted[key].double().norm()


def several_layers(a, b, bias, quantized, offsets):
    hidden = sb.merged_gemm(a, b[:136], b[136:], activation="geglu") + quantized_layer(a, bias, quantized)
    hidden = sb.grouped_gemm(hidden, b.view(2, 136, 72).mT, offsets, bias=bias[:72], activation="silu")
    return sb.gemm(hidden, b, bias=bias, activation=GPT_OSS)


def test_a_compiled_graph_has_the_same_gradients():
    inputs = drawn(LAYER | {"a": (9, 72)}, BF16, "cpu", SMALL_WEIGHTS)
    options = {"quantized": sb.quantize(inputs["b"], "fp8_row"), "offsets": indices((0, 4, 9), "cpu")}
    compiled = torch.compile(several_layers, backend="aot_eager", fullgraph=True)
    got, wanted = (tuple(gradients(each, inputs, **options).values()) for each in (compiled, several_layers))
    torch.compiler.reset()
    assert_same_bits(got, wanted)


def test_a_frozen_weight_keeps_no_input():
    a, b = drawn({"a": (9, 64), "b": (32, 64)}, BF16, "cpu").values()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        sb.gemm(a.requires_grad_(), b, activation="swiglu")
    assert sorted(saved) == [(9, 32), (32, 64)]


def test_what_has_no_gradient_is_named():
    x = normal((8, 32), "cpu", 0).bfloat16()
    leaf, times_x = x.clone().requires_grad_(), functools.partial(sb.gemm, x)
    with pytest.raises(NoGradientError, match="b requires grad, and a result with an out_format"):
        times_x(leaf, out_format="mxfp8")
    with pytest.raises(NoGradientError, match=r"b requires grad, and an operand of type torch\.float8_e4m3fn"):
        times_x(x.to(E4M3).requires_grad_())
    with pytest.raises(NoGradientError, match=r"b\.scale requires grad"):
        times_x(sb.Quantized(x.to(E4M3), torch.ones((), requires_grad=True), "fp8_tensor"))
    with pytest.raises(ValueError, match="operator is softmax"):
        straight_through(sb.softmax, leaf, x)
    with pytest.raises(ValueError, match=r"x has shape \[8, 32\] and quantized has \[4, 32\]"):
        straight_through(sb.gemm, leaf, sb.quantize(x[:4], "mxfp8"), x)
