"""attention's accuracy limits, up to a million keys."""

import math

import pytest
import torch

import samebits as sb
from attention_support import (
    ALL_FP8,
    CAPPED,
    FP8_CACHE,
    NARROW_FP8,
    PLAIN,
    WIDE,
    WIDE_CAPPED_CACHE,
    WIDE_FP8,
    Kind,
    main_kinds,
    take,
)
from samebits import reference
from support import BF16, E4M3, F16, FP8, apply, assert_same_bits, indices, normal, operand, relative_error


def limit_inputs(device, kind, keys, mean, raised, heads=4):
    """4096 outputs. A raised logit is 9 for every query, among logits of unit variance."""
    qk_mean, dim = mean if raised is None else 0, kind.dim
    q = normal((1, 4096 // (heads * kind.v_dim), heads, dim), device, 1, qk_mean)
    k = normal((1, keys, 1, dim), device, 2, qk_mean)
    if raised is not None:
        place = {"first": 0, "middle": keys // 2 + 37, "last": keys - 1}[raised]
        q[..., 0], k[..., 0], k[:, place] = 8, 0, 0
        k[:, place, :, 0] = 9 * math.sqrt(dim) / 8
    return q, k, normal((1, keys, 1, kind.v_dim), device, 3, mean)


def check_accuracy(device, kind, keys, mean, raised, page=None):
    """With a `page` size it is one token of decoding, over shuffled pages."""
    inputs = limit_inputs(device, kind, keys, mean, raised, heads=4096 // kind.v_dim if page else 4)
    q, k, v = map(operand, inputs, kind.types)
    del inputs
    options = {"softcap": 30.0 if kind.capped else None}
    expected = reference.attention(q, k, v, **options)
    if page:
        ids = torch.randperm(keys // page, generator=torch.Generator().manual_seed(4))
        k, v = (take(apply(lambda data: data.view(-1, page, *data.shape[2:]), x), ids.argsort()) for x in (k, v))
        options |= {"page_table": ids[None].to(device), "kv_lens": indices([keys], device)}
    error = relative_error(sb.attention(q, k, v, out_dtype=BF16, return_lse=True, **options)[0], expected)
    assert error <= (4e-3 if kind.types[0] not in FP8 else 1.5e-2 if mean == 1 else 3e-2)


every_mean = pytest.mark.parametrize("mean", [0, 1])
every_raised_logit = pytest.mark.parametrize("raised", [None, "first", "middle", "last"])
ALL_F16 = Kind((F16,) * 3, 128, 128)


@pytest.mark.parametrize(
    "kind", [PLAIN, ALL_F16, ALL_FP8, NARROW_FP8, FP8_CACHE, WIDE, WIDE_FP8, CAPPED, WIDE_CAPPED_CACHE], ids=str
)
@pytest.mark.parametrize("keys", [256, 1024, 8192])
@every_mean
def test_accuracy_limit(device, kind, keys, mean):
    for raised in None, "first", "middle", "last":
        print(f"{raised=}")
        check_accuracy(device, kind, keys, mean, raised)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [PLAIN, ALL_FP8], ids=str)
@every_mean
@every_raised_logit
def test_accuracy_limit_at_a_million_keys(kind, mean, raised):
    check_accuracy("cuda", kind, 2**20, mean, raised)


@pytest.mark.gpu
@main_kinds
@pytest.mark.parametrize(("mean", "raised"), [(0, None), (1, None), (1, "first")])
def test_accuracy_limit_of_paged_decode_at_a_million_keys(kind, mean, raised):
    check_accuracy("cuda", kind, 2**20, mean, raised, page=16)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [WIDE, WIDE_FP8, CAPPED], ids=str)
def test_accuracy_limit_of_other_kernels_at_a_million_keys(kind):
    check_accuracy("cuda", kind, 2**20, 1, "first", page=128)


def test_accuracy_limit_at_a_million_keys_on_the_cpu():
    check_accuracy("cpu", NARROW_FP8, 2**20, 1, "first")


@pytest.mark.parametrize("keys", [2**17, 2**20])
def test_fp8_mean_of_a_constant_is_that_constant(device, keys):
    """The tensor core's FP8 accumulator truncates, which a constant of 1 would hide."""
    q, k = (torch.zeros((1, rows, 1, 64), device=device, dtype=E4M3) for rows in (2, keys))
    out = sb.attention(q, k, torch.full_like(k, 1.125))
    assert_same_bits(out, torch.full_like(out, 1.125))
