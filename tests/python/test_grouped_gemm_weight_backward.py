"""Each matrix of `grouped_gemm_weight_backward` has the bits of `gemm` on its group's rows alone."""

import itertools

import pytest
import torch

import samebits as sb
from gemm_gradient_support import drawn
from gemm_support import CLUSTERS, nearest_tile, product
from support import BF16, F16, F32, LAYOUTS, Guarded, assert_same_bits, indices, laid_out, name, refused_on_the_cpu

OFFSETS = 3, 3, 4, 68, 68, 85, 300


def example_calls(new, rows):
    arguments = {"grad": new(rows, 24), "a": new(rows, 64), "offsets": indices((0, 2, rows), new(1).device)}
    return {
        "grouped_gemm_weight_backward": arguments,
        "grouped_gemm_weight_backward out": arguments | {"out": new(2, 24, 64)},
    }


def one_by_one(grad, a, offsets, **options):
    groups = (slice(*ends) for ends in itertools.pairwise(offsets))
    return torch.stack([sb.gemm(grad[rows].mT.contiguous(), a[rows].mT.contiguous(), **options) for rows in groups])


def operands(n, k, dtype, device):
    """With NaN in the rows outside the groups."""
    grad, a = drawn({"grad": (310, n), "a": (310, k)}, dtype, device).values()
    for x in grad, a:
        x[: OFFSETS[0]] = x[OFFSETS[-1] :] = torch.nan
    return grad, a


@pytest.mark.sanitize
@pytest.mark.parametrize(("n", "k", "dtype"), [(136, 264, BF16), (1, 72, BF16), (67, 33, F16)], ids=name)
def test_the_bits_of_each_group_alone(n, k, dtype, device):
    grad, a = operands(n, k, dtype, device)
    grad[70, 0] = a[71, 0] = torch.inf  # a neighbour's rows must not be multiplied, even by 0
    out = Guarded((6, n, k), F32, device, "padded")
    sb.grouped_gemm_weight_backward(grad, a, indices(OFFSETS, device, torch.int64), alpha=0.3, out=out.tensor)
    assert_same_bits(out.tensor, one_by_one(grad, a, OFFSETS, alpha=0.3, out_dtype=F32))
    assert not out.tensor[[0, 3]].any()
    out.assert_guards_intact()


@pytest.mark.gpu
def test_operands_at_the_edges_of_their_allocations():
    """PyTorch gives a large tensor memory of its own, beside which nothing may be mapped."""
    torch.cuda.empty_cache()
    grad, a = (torch.empty(8192, 2048, dtype=BF16, device="cuda").normal_() for _ in range(2))
    offsets = 0, 7, 500, 500, 4001, 8192
    assert_same_bits(sb.grouped_gemm_weight_backward(grad, a, indices(offsets, "cuda")), one_by_one(grad, a, offsets))


def test_it_accumulates_in_place(device):
    grad, a = operands(72, 40, BF16, device)
    (total,) = drawn({"total": (6, 72, 40)}, F32, device).values()
    expected = total + one_by_one(grad, a, OFFSETS, out_dtype=F32)
    assert_same_bits(
        sb.grouped_gemm_weight_backward(grad, a, indices(OFFSETS, device), residual=total, out=total), expected
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bits(layout, device):
    grad, a = operands(24, 40, BF16, device)
    got = sb.grouped_gemm_weight_backward(laid_out(grad, layout), laid_out(a, layout), indices(OFFSETS, device))
    assert_same_bits(got, one_by_one(grad, a, OFFSETS))


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_offsets_are_clamped_to_the_rows(rows, device):
    grad, a = drawn({"grad": (rows, 16), "a": (rows, 8)}, BF16, device).values()
    got = sb.grouped_gemm_weight_backward(grad, a, indices((-5, 0, 4, 2**30), device))
    assert_same_bits(got, one_by_one(grad, a, (0, 0, 4, 9)))
    if rows > 4:
        with refused_on_the_cpu(device, "must not decrease"):
            sb.grouped_gemm_weight_backward(grad, a, indices((4, 2, 9), device))


@pytest.mark.gpu
@pytest.mark.parametrize("scheduler", ["fixed", "queue"])
@pytest.mark.parametrize("cluster", CLUSTERS[:4], ids=name)
@pytest.mark.parametrize("tile", [(192, 128), (128, 256), (128, 128), (64, 64)], ids=name)
def test_every_tile_has_the_same_bits(tile, cluster, scheduler):
    tile = nearest_tile(product(BF16, BF16, transposed=True), tile)
    grad, a = operands(392, 584, BF16, "cuda")
    shapes = dict(zip(("block_m", "block_n", "cluster_m", "cluster_n"), (*tile, *cluster), strict=True))
    tuning = sb.Tuning(**shapes, scheduler=scheduler, max_sms=8)
    got = sb.grouped_gemm_weight_backward(grad, a, indices(OFFSETS, "cuda"), tuning=tuning)
    assert_same_bits(got, one_by_one(grad, a, OFFSETS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": torch.zeros(4, 8)}, "grad has type"),
        ({"a": torch.zeros(4, 8, dtype=F16)}, "a has type"),
        ({"a": torch.zeros(5, 8, dtype=BF16)}, r"must be \[rows, N\] and \[rows, K\]"),
        ({"offsets": indices((0,), "cpu")}, "E from 1 to 1024"),
        ({"residual": torch.zeros(8, 8)}, "residual has shape"),
        ({"out": torch.zeros(1, 8, 8).mT}, "out has"),
    ],
)
def test_bad_input_is_named(changes, message):
    x = torch.zeros(4, 8, dtype=BF16)
    with pytest.raises((TypeError, ValueError), match=message):
        sb.grouped_gemm_weight_backward(**{"grad": x, "a": x, "offsets": indices((0, 4), "cpu")} | changes)
