"""No cluster, mix of clusters or scheduler changes a bit, or leaves a tile out."""

import functools
import itertools
import math

import pytest
import torch

import samebits as sb
from emulation import real_cpu
from gemm_support import (
    CLUSTERS,
    MXFP4,
    MXFP8,
    SQUARE,
    STRIP,
    Case,
    assert_same_result,
    clusters,
    label,
    nearest_tile,
    on,
    parts,
    product,
    run,
    take_rows,
    tuning,
)
from support import BF16, F32, POISON, assert_same_bits, bits, hopper_only, name

# A variant, and one of its tiles.
KERNELS = [
    (product(BF16, BF16), (128, 256)),
    (product(BF16, BF16), (32, 32)),
    (product(BF16, BF16, activation="swiglu", transposed=True), (64, 128)),
    (product(STRIP, SQUARE, STRIP, "swiglu"), (128, 256)),
    (product(BF16, MXFP4, F32), (16, 32)),
    (product(MXFP8, MXFP8, F32), (256, 128)),
    (product(BF16, BF16, F32, grouped=True), (128, 192)),
    (product(BF16, MXFP4, F32, grouped=True), (16, 64)),
]
KERNELS = [(variant, nearest_tile(variant, tile)) for variant, tile in KERNELS]
every_kernel = pytest.mark.parametrize(("variant", "tile"), KERNELS, ids=[label(row[0]) for row in KERNELS])


def divides(small, large):
    return small != large and large[0] % small[0] == 0 and large[1] % small[1] == 0


def arrangements(variant, tile, max_sms):
    """Every tuning of this tile, the planner's own choices included."""
    for cluster in [(0, 0), *clusters(variant, tile)]:
        if math.prod(cluster) > (max_sms or math.inf):
            continue
        fallbacks = [(0, 0), *(small for small in CLUSTERS if any(cluster) and divides(small, cluster))]
        for fallback, scheduler in itertools.product(fallbacks, ["fixed", "queue"]):
            yield tuning(tile, cluster, fallback, scheduler=scheduler, max_sms=max_sms)


@functools.cache
def large_call(variant):
    """Far more tiles than SMs, in odd and ragged counts. The CPU computes a few rows of `a`, which then repeat."""
    sizes = [1400, 0, 3, 700, 17, 2050, 130]
    case = Case(variant, 1, (7 * len(sizes), 1650, 272), [7] * len(sizes))
    arguments, expected = case.arguments("cuda"), on("cuda", case.expected())
    rows = torch.cat([7 * group + torch.arange(size) % 7 for group, size in enumerate(sizes)]).cuda()
    arguments["a"] = take_rows(arguments["a"], rows)
    if variant.grouped:
        arguments["offsets"] = torch.tensor([0, *itertools.accumulate(sizes)], device="cuda")
    return arguments, take_rows(expected, rows)


def poison(out):
    for part in parts(out)[:2] if isinstance(out, sb.Quantized) else [out]:
        bits(part).fill_(POISON)
    return out


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("max_sms", [0, 7, 30])
def test_many_tiles_for_each_cluster(variant, tile, max_sms):
    arguments, expected = large_call(variant)
    out = take_rows(expected, torch.arange(expected.shape[0], device="cuda"))
    for choice in arrangements(variant, tile, max_sms):
        assert_same_result(run(**arguments, out=poison(out), tuning=choice), expected, str(choice))


@pytest.mark.gpu
@every_kernel
def test_few_tiles(variant, tile):
    """Some clusters get none, and some blocks of a cluster lie outside the output."""
    for seed, shape in enumerate([(1, 8, 64), (300, 8, 128), (2, 530, 144), None, None]):
        case = Case(variant, seed, shape)
        expected = case.expected()
        for choice in arrangements(variant, tile, 0):
            case.assert_gives(expected, "cuda", choice)


@hopper_only
@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("variant", "tile"), KERNELS[1::3], ids=[label(row[0]) for row in KERNELS[1::3]])
def test_a_mix_on_seven_sms(variant, tile):
    case = Case(variant, 0, (300, 530, 144))
    for scheduler in "fixed", "queue":
        choice = tuning(tile, (2, 2), (1, 1), max_sms=7, scheduler=scheduler)
        case.assert_gives(case.expected(), "cuda", choice)


@pytest.mark.gpu
@every_kernel
def test_in_a_graph(variant, tile):
    """Each replay must find its queue at the start again, and each call must wait for the one before it."""
    arguments, expected = large_call(variant)
    choices = list(arrangements(variant, tile, 0))[::3]
    for choice in choices:
        run(**arguments, tuning=choice)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [run(**arguments, tuning=choice) for choice in choices]
    for replay in range(3):
        for out in outs:
            poison(out)
        graph.replay()
        for out, choice in zip(outs, choices, strict=True):
            assert_same_result(out, expected, f"replay {replay} of {choice}")


@pytest.mark.gpu
@pytest.mark.parametrize("scheduler", ["fixed", "queue"])
@pytest.mark.parametrize("shapes", [((1, 1), (0, 0)), pytest.param(((2, 2), (2, 1)), marks=hopper_only)], ids=name)
def test_a_chain_of_dependent_calls(shapes, scheduler):
    """The launches queue up, and the allocator hands each the workspace that the one before has just given back."""
    case = Case(product(BF16, BF16), 0, (4000, 1024, 1024))
    a, b = case.a.cuda(), case.b.cuda()

    def chain(choice):
        return functools.reduce(lambda x, _: sb.gemm(x, b, alpha=1 / 32, tuning=choice), range(8), a)

    expected, choice = chain(tuning((128, 256))), tuning((128, 256), *shapes, scheduler=scheduler)
    chain(choice)
    torch.cuda._sleep(10**7)
    assert_same_bits(chain(choice), expected)


@hopper_only
@pytest.mark.gpu
def test_queues_on_two_streams_at_once():
    (variant, tile), choices = KERNELS[0], [((2, 2), (1, 1)), ((4, 1), (2, 1))]
    arguments, expected = large_call(variant)
    torch.cuda.synchronize()
    outs = []
    for choice in choices:
        with torch.cuda.stream(torch.cuda.Stream()):
            outs += [run(**arguments, tuning=tuning(tile, *choice, scheduler="queue")) for _ in range(4)]
    torch.cuda.synchronize()
    for out in outs:
        assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("message", "choice"),
    [
        ("3x1", tuning(cluster=(3, 1))),
        ("4x2", tuning(cluster=(4, 2))),
        ("fallback", tuning(fallback=(1, 1))),
        ("fallback", tuning(cluster=(2, 1), fallback=(2, 1))),
        ("fallback", tuning(cluster=(2, 1), fallback=(2, 2))),
        ("fallback", tuning(cluster=(4, 1), fallback=(1, 2))),
        pytest.param("max_sms", tuning(cluster=(2, 2), max_sms=3), marks=hopper_only),
        ("1x4", tuning((16, 64), (1, 4))),
        ("128x256", tuning((128, 256))),
    ],
    ids=lambda value: value if isinstance(value, str) else name([value.cluster_m, value.cluster_n, value.fallback_m]),
)
def test_an_impossible_tuning_is_refused(message, choice):
    arguments = Case(product(BF16, MXFP4, F32), 0, (64, 64, 64)).arguments("cuda")
    out = poison(torch.empty(64, 64, device="cuda"))
    with pytest.raises(ValueError, match=message):
        run(**arguments, out=out, tuning=choice)
    assert (bits(out) == POISON).all()


@real_cpu()
def test_the_cpu_takes_any_tuning():
    case = Case(product(BF16, BF16), 0, (5, 8, 32))
    case.assert_gives(case.expected(), "cpu", tuning((128, 256), (2, 2), (2, 1), scheduler="queue"))


@pytest.mark.parametrize(
    ("error", "message", "choice"),
    [
        (ValueError, "tuning.scheduler is 'static'; it must be 'fixed' or 'queue'", sb.Tuning(scheduler="static")),
        (TypeError, "tuning.scheduler is of type int", sb.Tuning(scheduler=1)),
        (TypeError, "tuning.fallback_m is of type str", sb.Tuning(fallback_m="2")),
    ],
)
def test_a_malformed_tuning_is_refused(error, message, choice):
    a = torch.zeros(4, 32, dtype=BF16)
    with pytest.raises(error, match=message):
        sb.gemm(a, a, tuning=choice)
