"""`gemm_forward` has the result of `gemm` or `grouped_gemm`, and as its pre-activation that of no activation."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import GPT_OSS, activation_name, drawn
from gemm_support import nearest_tile, product
from support import BF16, F16, F32, assert_same_bits, indices, name


def example_calls(new, rows):
    return {"gemm_forward": {"a": new(2, rows, 64), "b": new(32, 64), "activation": "swiglu", "out_dtype": F32}}


def assert_both_results(a, b, offsets=None, *, activation, residual=None, out_dtype=None, tuning=None, **options):
    __tracebackhide__ = True
    function, operands = (sb.gemm, (a, b)) if offsets is None else (sb.grouped_gemm, (a, b, offsets))
    last = {"activation": activation, "residual": residual, "out_dtype": out_dtype}
    plain = function(*operands, **options)
    plain = torch.cat([plain[..., ::2], plain[..., 1::2]], -1) if activation is GPT_OSS else plain
    got = sb.gemm_forward(a, b, offsets, **last, **options, tuning=tuning)
    assert_same_bits(got, (function(*operands, **last, **options), plain))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n", "activation"), [(272, "swiglu"), (272, GPT_OSS), (1, "sigmoid"), (70, "geglu")], ids=activation_name
)
def test_dense(n, activation, device):
    inputs = drawn({"a": (2, 70, 72), "b": (2, n, 72), "bias": (n,), "residual": (70, max(n // 2, 1))}, F16, device)
    assert_both_results(**inputs, alpha=0.2, activation=activation, out_dtype=F32)


@pytest.mark.sanitize
def test_groups_and_the_rows_outside_them(device):
    inputs = drawn({"a": (160, 72), "b": (3, 272, 72), "bias": (3, 272)}, BF16, device)
    assert_both_results(**inputs, offsets=indices((2, 5, 5, 135), device), activation="swiglu")


@pytest.mark.parametrize(("of_a", "of_b"), [("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row"), (None, "mxfp4")])
def test_quantized_operands(of_a, of_b, device):
    a, b = drawn({"a": (70, 128), "b": (256, 128)}, BF16, device).values()
    assert_both_results(sb.quantize(a, of_a) if of_a else a, sb.quantize(b, of_b), activation="swiglu")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 256), (192, 96), (128, 160), (64, 32), (32, 64)], ids=name)
def test_tiles(tile):
    tile = nearest_tile(product(BF16, BF16, activation="swiglu"), tile)
    inputs = drawn({"a": (700, 136), "b": (1040, 136)}, BF16, "cuda")
    assert_both_results(**inputs, activation="swiglu", tuning=sb.Tuning(block_m=tile[0], block_n=tile[1], max_sms=4))


def test_blackwell_refuses_it_by_name():
    x = sb.ArraySpec((8, 64), "bfloat16")
    assert (
        "keeps its pre-activation has no kernel for sm_100a"
        in sb.supports(sb.gemm_forward, x, x, arch="sm_100a").reason
    )
