"""What `scan` computes, and its promises. Each test runs on both back ends."""

import math

import pytest
import torch

import samebits as sb
from emulation import real_cpu
from samebits.bench.contest import Contest
from samebits.bench.workloads.scan import Scan
from scan_support import (
    BUNDLE,
    F64,
    FLOATS,
    OPS,
    PIECE,
    RUN,
    SIGNED,
    UNSIGNED,
    by_segment,
    exact,
    in_documented_order,
    keys_of,
    random_input,
    random_offsets,
)
from support import BF16, F16, F32, PORTABLE, assert_same_bits, name, relative_error

LENGTHS = (1, 2, RUN, RUN + 1, BUNDLE, BUNDLE + 1, PIECE - 1, PIECE, PIECE + 1, 8 * PIECE, 33 * PIECE + 5)


@pytest.mark.parametrize(("op", "dtype"), [("sum", F32), ("sum", F64), ("prod", F32)], ids=name)
def test_bits_follow_the_documented_order_and_no_later_element(device, op, dtype):
    x = random_input((65 * PIECE + 77,), dtype, op)
    expected = in_documented_order(x, op)
    for length in (*LENGTHS, len(x)):
        assert_same_bits(sb.scan(x[:length].to(device), op=op), expected[:length].to(device), f"length {length}")


def test_the_order_holds_past_a_thousand_pieces(device):
    x = torch.rand(1025 * PIECE + 1, generator=torch.Generator().manual_seed(0))
    assert_same_bits(sb.scan(x.to(device)), in_documented_order(x))


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize("op", OPS)
def test_floats_match_fp64(device, op, dtype):
    x = random_input((2, 9 * PIECE + 3), dtype, op) + (op == "sum")
    wide = F64 if dtype == F64 else F32
    out = sb.scan(x.to(device), op=op, out_dtype=wide).cpu()
    limit = (2e-6 if wide == F32 else 2e-14) * (50 if op == "prod" else 1)  # a product keeps every rounding error
    assert relative_error(out, exact(x, op)) < limit
    assert_same_bits(sb.scan(x.to(device), op=op), out.to(dtype))


@pytest.mark.parametrize("dtype", [F32, F64], ids=name)
def test_logsumexp_of_two_is_within_a_few_ulps_at_any_distance(device, dtype):
    gaps = -torch.logspace(-9, math.log10(80 if dtype == F32 else 700), 4000, dtype=dtype)
    out = sb.scan(torch.stack([torch.zeros_like(gaps), gaps], 1).to(device), op="logsumexp")[:, 1].cpu()
    assert (out / gaps.double().exp().log1p() - 1).abs().max() < 3 * torch.finfo(dtype).eps


INTEGER_CASES = [
    (op, dtype, dtype) for index, dtype in enumerate(SIGNED + UNSIGNED) for op in (OPS[index % 2], OPS[2 + index % 2])
]
INTEGER_CASES += [
    ("sum", torch.int8, torch.int64),
    ("sum", torch.uint8, torch.int32),
    ("min", torch.uint32, torch.uint64),
]


@pytest.mark.parametrize(("op", "dtype", "out_dtype"), INTEGER_CASES, ids=name)
def test_integers_are_exact_and_wrap(device, op, dtype, out_dtype):
    x = random_input((2, 2 * PIECE + 3), dtype, op)
    out = sb.scan(x.to(device), op=op, out_dtype=out_dtype, exclusive=True).cpu()
    assert_same_bits(out[:, 1:], exact(x.to(out_dtype), op)[:, :-1])
    info = torch.iinfo(out_dtype)
    assert out[:, 0].tolist() == [{"sum": 0, "prod": 1, "min": info.max, "max": info.min}[op]] * 2


def test_a_mask_counts_in_int64(device):
    mask = random_input((3, 100), torch.bool).to(device)
    assert_same_bits(sb.scan(mask), mask.cumsum(-1))


@pytest.mark.parametrize("mean", [0, 1])
def test_sums_meet_the_accuracy_limit(device, mean):
    x = (random_input((2**21,)) + mean).abs()
    assert relative_error(sb.scan(x.to(device)).cpu(), exact(x)) < 2e-6


def test_a_sum_of_probabilities_never_falls_and_is_level_on_zeros(device):
    x = (4 * random_input((2**21,))).softmax(0) * (random_input((2**21,), seed=1) > 0)
    offsets = random_offsets(len(x), 30_000)
    for options in ({}, {"offsets": offsets.to(device)}, {"keys": keys_of(offsets).to(device)}):
        inside = keys_of(offsets).diff() == 0 if options else slice(None)
        steps = sb.scan(x.to(device), init=0.3, **options).cpu().diff()[inside]
        assert (steps >= 0).all()
        assert (steps[x[1:][inside] == 0] == 0).all()


def test_half_ulps_never_make_a_sum_fall(device):
    for start in (0, RUN - 2, BUNDLE - 2, PIECE - 2, PIECE - 1):
        x = torch.cat([torch.zeros(start), torch.tensor([1, 2**-24, 2**-24, 0])])
        out = sb.scan(x.to(device))[start:]
        assert (out.diff() >= 0).all()
        assert out[2] == out[3]


@pytest.mark.parametrize("length", [5, 700, 2 * PIECE + 1, 9 * PIECE])
def test_exclusive_reverse_and_init_are_the_plain_scan_rearranged(device, length):
    x = random_input((3 if length > PIECE else 150, length)).to(device)
    plain = sb.scan(x)
    shifted = torch.cat([torch.zeros_like(x[:, :1]), plain[:, :-1]], 1)
    assert_same_bits(sb.scan(x, exclusive=True), shifted)
    assert_same_bits(sb.scan(x.flip(1), reverse=True), plain.flip(1))
    assert_same_bits(sb.scan(x, init=0.1), 0.1 + plain)
    init = torch.tensor([0.1], device=device)
    assert_same_bits(sb.scan(x.flip(1), init=init, exclusive=True, reverse=True), (init + shifted).flip(1))


@pytest.mark.parametrize("length", [1, 3, 32, RUN, 100, BUNDLE, 1000, PIECE // 2, PIECE, PIECE + 1, 9 * PIECE + 1])
def test_a_row_has_the_bits_that_it_has_alone(device, length):
    x = random_input((max(2 * PIECE // length, 130 * (length <= PIECE)) + 3, length))
    rows = [0, 1, len(x) // 2, -1]
    expected = torch.stack([in_documented_order(x[row]) for row in rows])
    assert_same_bits(sb.scan(x.to(device))[rows], expected)


@pytest.mark.parametrize("shape", [(3, 5, 70), (2, 600, 40), (1, 2 * PIECE + 9, 3), (1, PIECE + 600, 600)], ids=name)
@pytest.mark.parametrize("reverse", [False, True])
def test_an_outer_axis_has_the_bits_of_the_last(device, shape, reverse):
    x = random_input(shape).to(device)
    expected = sb.scan(x.mT.contiguous(), reverse=reverse, exclusive=reverse).mT
    assert_same_bits(sb.scan(x, axis=1, reverse=reverse, exclusive=reverse), expected)


@pytest.mark.parametrize(
    ("length", "mean"), [(600, 2), (3 * PIECE, 32), (4 * PIECE, 600), (20 * PIECE, 5000), (100 * PIECE, 300_000)]
)
@pytest.mark.parametrize("options", [{}, {"reverse": True, "exclusive": True, "init": 2.5}], ids=["plain", "reverse"])
def test_a_segment_has_the_bits_that_it_has_alone(device, length, mean, options):
    x, offsets = random_input((2, length)), random_offsets(length, mean)
    expected = by_segment(lambda part: sb.scan(part, **options), x, offsets)
    assert_same_bits(sb.scan(x.to(device), offsets=offsets.to(device), **options), expected)


def test_segments_that_end_on_the_edges_of_the_order(device):
    sizes = [
        size + excess for size in (RUN, BUNDLE, PIECE - 256, PIECE, 2 * PIECE, 32 * PIECE) for excess in (0, 1, -1)
    ]
    offsets = torch.tensor([0, PIECE, PIECE, *sizes, *[0] * 5000, 7]).cumsum(0)
    x = random_input((int(offsets[-1]),))
    assert_same_bits(sb.scan(x.to(device), offsets=offsets.to(device)), by_segment(sb.scan, x, offsets.unique()))


def test_what_lies_outside_the_offsets_makes_segments_too(device):
    out = sb.scan(torch.ones(7, device=device), offsets=torch.tensor([2, 4, 5], device=device))
    assert out.tolist() == [1, 2, 1, 2, 1, 1, 2]


@pytest.mark.parametrize(("length", "mean"), [(50, 4), (2 * PIECE, 3), (2 * PIECE, 900), (70 * PIECE, 200_000)])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "exclusive": True, "init": 7}], ids=["plain", "reverse"])
def test_keys_restart_as_offsets_do(device, length, mean, options):
    x = random_input((2, length), torch.int32).to(device)
    offsets = [random_offsets(length, mean, seed) for seed in range(2)]
    expected = [sb.scan(x, offsets=cuts.to(device), **options) for cuts in offsets]
    keys = torch.stack([keys_of(cuts) for cuts in offsets]).to(device)
    assert_same_bits(sb.scan(x, keys=keys[0] << 32, **options), expected[0])
    assert_same_bits(sb.scan(x, keys=keys.int(), **options), torch.stack([expected[0][0], expected[1][1]]))


def test_one_key_gives_the_bits_of_none(device):
    x = torch.full((250_000,), 0.1, dtype=F64)
    keys = torch.zeros(len(x), dtype=torch.int32, device=device)
    for _ in range(20):
        assert_same_bits(sb.scan(x.to(device), keys=keys), in_documented_order(x))


def test_broadcast_and_negative_strides():
    x = random_input((4, 300))
    assert_same_bits(sb.scan(x[:, :1].expand(4, 300)), sb.scan(x[:, :1].repeat(1, 300)))
    assert_same_bits(torch.from_numpy(sb.scan(x.numpy()[::-1, ::-1])), sb.scan(x.flip(0, 1)))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0)], ids=name)
def test_empty_input(device, shape):
    assert sb.scan(torch.zeros(shape, device=device)).shape == shape


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=name)
@pytest.mark.parametrize("op", OPS)
def test_infinities_nan_and_zeros(device, op, dtype):
    special = torch.tensor([-math.inf, math.inf, math.nan, -0.0, 0.0, 1.0], dtype=dtype)
    x = torch.cartesian_prod(special, special, special)
    out = sb.scan(x.to(device), op=op)
    torch.testing.assert_close(out.cpu(), exact(x, op).to(dtype), equal_nan=True)
    assert_same_bits(out, sb.scan(x, op=op))


def test_the_queries_name_few_kernels_and_little_scratch():
    ends = [kernel.name.rpartition(".")[2] for kernel in sb.runtime.scan_kernels("float32")]
    tilings = ["packed_portable", "chained_portable"] if PORTABLE else ["packed", "cluster", "chained"]
    assert ends == ["scan_prepare", *tilings, "sum", "sum_totals_only"]
    assert sb.runtime.scan_workspace_bytes((10**6, PIECE), "float32") == 0
    assert 0 < sb.runtime.scan_workspace_bytes((2**33,), "float64", offsets=True) < 2**33 * 48 / PIECE


def zeros(*shape, dtype=F32):
    return torch.zeros(shape, dtype=dtype)


I32, I64 = torch.int32, torch.int64
REFUSALS = [
    (ValueError, r"axis is 2; for x of shape \[4, 6\] it must be from -2 to 1", {"axis": 2}),
    (ValueError, r"x has shape \[\]; it must have an axis", {"x": zeros()}),
    (ValueError, "op is 'mean'; it must be 'sum' or", {"op": "mean"}),
    (TypeError, "x has type e4m3; it must be bf16", {"x": zeros(4, dtype=torch.float8_e4m3fn)}),
    (TypeError, "x has type i32; op logsumexp needs", {"x": zeros(4, dtype=I32), "op": "logsumexp"}),
    (TypeError, "out has type i32; it must be bf16", {"out_dtype": I32}),
    (TypeError, "out has type f32; it must be f64", {"x": zeros(4, dtype=F64), "out_dtype": F32}),
    (TypeError, "out has type i32; it must hold every value", {"x": zeros(4, dtype=I64), "out_dtype": I32}),
    (TypeError, "out has type uint64; it must hold", {"x": zeros(4, dtype=I32), "out_dtype": torch.uint64}),
    (ValueError, r"out has shape \[6, 4\]; it must be \[4, 6\]", {"out": zeros(6, 4)}),
    (TypeError, "init is 0.5, a float", {"x": zeros(4, dtype=I32), "init": 0.5}),
    (ValueError, "init is 256; .* from 0 to 255", {"x": zeros(4, dtype=torch.uint8), "init": 256}),
    (TypeError, "init has type bf16; it must be f32", {"init": zeros(1, dtype=BF16)}),
    (ValueError, r"init has shape \[4\]; it must have one element", {"init": zeros(4)}),
    (TypeError, "init is of type str", {"init": "0"}),
    (TypeError, "exclusive is of type int", {"exclusive": 1}),
    (TypeError, "offsets has type f32", {"offsets": zeros(2)}),
    (ValueError, r"offsets has shape \[0\]", {"offsets": zeros(0, dtype=I32)}),
    (ValueError, r"offsets\[2\] is 1; it must be from 3 to 6", {"offsets": torch.tensor([0, 3, 1])}),
    (ValueError, r"offsets\[1\] is 7; it must be from 0 to 6", {"offsets": torch.tensor([0, 7])}),
    (TypeError, "keys has type f32", {"keys": zeros(6)}),
    (ValueError, r"keys has shape \[4\]; it must be that of x, \[4, 6\], or \[6\]", {"keys": zeros(4, dtype=I32)}),
    (ValueError, "offsets and keys are both given", {"offsets": zeros(1, dtype=I32), "keys": zeros(6, dtype=I32)}),
    (ValueError, "the extent of axis -1 must be at most", {"x": zeros(1).expand(2**39)}),
]


@pytest.mark.parametrize(("error", "message", "arguments"), REFUSALS, ids=[case[1][:24] for case in REFUSALS])
@real_cpu()
def test_bad_input_is_refused(error, message, arguments):
    with pytest.raises(error, match=message):
        sb.scan(**{"x": zeros(4, 6)} | arguments)


def test_an_output_that_partly_overlaps_its_input_is_refused(device):
    x = torch.ones(3, 3, device=device)
    for source, out in ((x[0, 1:], x[0, :-1]), (x, x.T)):
        with pytest.raises(ValueError, match=r"out at .* overlaps x"):
            sb.scan(source, out=out)
    assert (x == 1).all()


@pytest.mark.parametrize(
    "workload", [Scan((9000,)), Scan((3, 500), "float64"), Scan((9000,), segment_mean=32)], ids=str
)
def test_the_benchmark_tells_a_right_scan_from_a_wrong_one(workload):
    contest = Contest(workload, "cpu")
    assert contest.error(contest.ours()) < workload.tolerance < contest.error(contest.ours(init=0.01))
