"""grouped_gemm: each group has the dense GEMM's bits, whatever the offsets are."""

import dataclasses
import itertools
import random

import pytest
import torch

import samebits as sb
from gemm_support import (
    EVERY_FORMAT,
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    SQUARE,
    STRIP,
    TENSOR,
    Case,
    assert_right_in_any_layout,
    assert_same_result,
    assert_the_gpu_gives_the_cpu_bits,
    each_part,
    label,
    on,
    product,
    run,
    take_rows,
    tuning,
    with_tiles,
)
from samebits import reference
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    POISON,
    Guarded,
    assert_same_bits,
    bits,
    indices,
    laid_out,
    name,
    on_gpu,
    relative_error,
    skip_races_if_emulated,
)


def grouped(*variants):
    return [variant._replace(grouped=True) for variant in variants]


FORMATS = grouped(*EVERY_FORMAT)
EVERY_TILE = grouped(product(BF16, BF16, F32), product(BF16, MXFP4, F32))
FUSIONS = grouped(
    product(STRIP, SQUARE, STRIP, "swiglu"),
    product(BF16, MXFP4, BF16, "swiglu"),
    product(BF16, BF16, BF16, "swiglu", transposed=True),
    product(F16, F16, F16, None, F16, transposed=True),
    product(STRIP, SQUARE, BF16, None, BF16),
    product(SQUARE, (SQUARE, E5M2), F16, "relu", aligned=False),
    product(ROW, ROW, BF16, "geglu", F32, aligned=False),
    product(F16, TENSOR, TENSOR, "gelu"),
    product(NVFP4, NVFP4, NVFP4, "swiglu"),
    product(MXFP8, MXFP4, MXFP8, "geglu_tanh", aligned=False),
    product(MXFP4, STRIP, MXFP4, "silu", BF16),
    product(E4M3, E5M2, BF16, "gelu_tanh"),
    product(BF16, BF16, ROW),
    product(BF16, MXFP4, TENSOR, measured=True),
)
SMALL_TILE = tuning((64, 64))

every_format = pytest.mark.parametrize("variant", FORMATS, ids=label)
both_loops = pytest.mark.parametrize("variant", EVERY_TILE, ids=label)


@pytest.mark.parametrize("variant", FORMATS + FUSIONS, ids=label)
def test_random_calls_have_the_dense_bits_on_the_cpu(variant):
    assert_right_in_any_layout(variant, 5)


@with_tiles(every=EVERY_TILE, one=FUSIONS, sanitize=[*EVERY_TILE, FUSIONS[0], FUSIONS[8]])
def test_the_gpu_gives_the_dense_bits_of_the_cpu(variant, tile):
    assert_the_gpu_gives_the_cpu_bits(variant, tile)


@both_loops
def test_accuracy_limit(device, variant):
    case = Case(variant, 0, (70, 64, 2880), [3, 67])
    out = sb.grouped_gemm(case.a.to(device), on(device, case.b), indices(case.offsets, device), out_dtype=F32)
    exact = reference.grouped_gemm(case.a, case.b, indices(case.offsets, "cpu"))
    assert relative_error(out.cpu(), exact) <= variant.accuracy_limit


@every_format
@pytest.mark.parametrize("sizes", [(0, 3, 0, 0, 130, 0), (0, 0, 0), (133, 0), (1, 1, 2, 0, 1)], ids=name)
def test_empty_and_ragged_groups(device, variant, sizes):
    case = Case(variant, 0, (133, 40, 208), sizes)
    case.assert_gives(case.expected(), device, SMALL_TILE)


@pytest.mark.parametrize("variant", [FUSIONS[0], FUSIONS[7], FUSIONS[8]], ids=label)
def test_a_quantized_output_without_any_group(device, variant):
    case = Case(variant, 0, (20, 128, 64), (0, 0))
    case.assert_gives(case.expected(), device)


@both_loops
def test_one_group_and_empty_results(device, variant):
    for shape, sizes in ((70, 40, 96), [70]), ((0, 8, 64), [0, 0]), ((4, 0, 64), [1, 3]), ((9, 8, 0), [2, 5]):
        case = Case(variant, 1, shape, sizes)
        assert_same_bits(run(**case.arguments(device), tuning=SMALL_TILE), case.expected(), str(shape))


@both_loops
@pytest.mark.parametrize("experts", [31, 32, 33, 513, 1024])
def test_many_experts(device, variant, experts):
    """As in decoding, most have no row or one. The planner picks the tile."""
    sizes = [*random.Random(experts).choices([0, 1, 2, 70], [60, 30, 9, 1], k=experts - 1), 2]
    case = Case(variant, experts, (sum(sizes) + 5, 40, 64), sizes)
    case.assert_gives(case.expected(), device)


@every_format
def test_a_row_has_the_same_bits_in_any_routing(device, variant):
    """The planner picks the tiles for the two main loops, which between them have all that there are."""
    case = Case(variant, 0, (4, 256, 1168 if device == "cuda" else 208), [1] * 4)
    arguments, expected = case.arguments(device), case.expected().to(device)
    for sizes in [(1, 0, 0, 0), (2, 1, 7, 1), (64, 0, 129, 15)] + [(160, 2048, 1, 900)] * (device == "cuda"):
        rows = torch.arange(4).repeat_interleave(torch.tensor(sizes)).to(device)
        routed = {"a": take_rows(arguments["a"], rows), "offsets": indices([0, *itertools.accumulate(sizes)], device)}
        out = run(**arguments | routed, tuning=None if variant in EVERY_TILE else SMALL_TILE)
        assert_same_bits(out, expected[rows], f"{sizes=}")


@pytest.mark.parametrize("variant", [*FORMATS, FUSIONS[0]], ids=label)
def test_what_no_group_uses_does_not_matter(device, variant):
    """The rows outside every group, and the experts that have no rows, hold NaN under scales of 0xFF."""
    case = Case(variant, 0, (90, 128, 208), [5, 0, 60, 0])
    case.offsets[0] = 2
    expected = case.expected()
    for unused in slice(2), slice(65, None):
        each_part(lambda x, rows=unused: bits(x)[rows].fill_(POISON), case.a)
    each_part(lambda x: bits(x)[1::2].fill_(POISON), case.b)
    case.assert_gives(expected, device, None if variant.out_format else SMALL_TILE)


@pytest.mark.sanitize
@both_loops
@pytest.mark.parametrize(
    "offsets",
    [
        (-5, 10, 1000, 2000),
        (-(2**31), -1, 2**31 - 1, 2**31 - 1),
        (-(2**62), 2**32 + 3, 2**40, 2**63 - 1),
        (200, 300, 400, 500),
        (90, 60, 30, 0),
        (0, 80, 10, 90),
        (0, 90, 0, 90),
        (20, 70, 70, 40),
    ],
    ids=name,
)
def test_bad_offsets_stay_inside_the_tensors(device, variant, offsets):
    """A row with one owner has its bits. On a GPU, falling offsets give a row several, and each element is one's."""
    case = Case(variant, 0, (90, 40, 96), [90, 0, 0])
    held = [min(max(offset, 0), 90) for offset in offsets]
    arguments = case.arguments(device) | {"a": laid_out(case.a.to(device), "dense")}
    arguments["offsets"] = indices(offsets, device, torch.int32 if max(offsets) < 2**31 else torch.int64)
    out = Guarded((90, 40), F32, device)
    if not on_gpu(device) and held != sorted(held):
        with pytest.raises(ValueError, match="offsets must not decrease"):
            run(**arguments, out=out.tensor)
        assert (bits(out.tensor) == -1).all()
        return
    if held != sorted(held):
        skip_races_if_emulated()
    run(**arguments, out=out.tensor, tuning=SMALL_TILE)
    out.assert_guards_intact()

    result, rows = out.tensor.cpu(), torch.arange(90)[:, None]
    explained = (bits(result) == 0) & ((rows < held[0]) | (rows >= held[-1]))
    for group, (begin, end) in enumerate(itertools.pairwise(held)):
        case.offsets = [0] * (group + 1) + [90] * (3 - group)
        explained |= (bits(result) == bits(case.expected())) & (rows >= begin) & (rows < end)
    assert explained.all(), f"rows {(~explained).any(1).nonzero().flatten().tolist()}"


@every_format
def test_strides_of_2_to_the_30(device, variant):
    case = Case(variant, 0, (3, 8, 64), [1, 0, 2])
    arguments = case.arguments(device)

    def far(x):
        memory = torch.empty(2**31 + x[0].numel(), dtype=x.dtype, device=device)
        return memory.as_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)

    b, expected = arguments["b"], case.expected()
    b = dataclasses.replace(b, data=far(b.data)) if isinstance(b, sb.Quantized) else far(b)
    assert_same_bits(run(**arguments | {"b": b}, tuning=SMALL_TILE), expected, "far experts")
    if variant in EVERY_TILE:
        out = far(torch.full_like(expected, torch.nan, device=device))
        assert_same_bits(run(**arguments, out=out, tuning=SMALL_TILE), expected, "far rows")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [*FORMATS, FUSIONS[0]], ids=label)
def test_a_graph_replays_with_new_offsets(variant):
    choice = None if variant in [*EVERY_TILE, FUSIONS[0]] else SMALL_TILE
    case = Case(variant, 0, (4, 128, 208), [4, 0])
    arguments = case.arguments("cuda")
    run(**arguments, tuning=choice)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(**arguments, tuning=choice)
    run(**Case(variant, 1, (3000, 512, 208), [100] * 30).arguments("cuda"), tuning=choice)
    for case.offsets in [0, 0, 4], [0, 1, 4], [0, 0, 0], [0, 4, 4]:
        arguments["offsets"].copy_(torch.tensor(case.offsets))
        graph.replay()
        assert_same_result(out, case.expected(), str(case.offsets))


@pytest.mark.parametrize("variant", [FORMATS[1], FORMATS[-1]], ids=label)
def test_experts_may_share_one_scale(device, variant):
    case = Case(variant, 0, (9, 8, 64), [4, 5])
    field = "scale" if variant.b_format == TENSOR else "global_scale"
    each = getattr(case.b, field).fill_(0.37)
    for scale in each[0], each[:1], each.view(2, 1, 1):
        b = on(device, dataclasses.replace(case.b, **{field: scale}))
        assert_same_bits(run(**case.arguments(device) | {"b": b}, tuning=SMALL_TILE), case.expected())


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def with_scale(scale):
    return {"b": sb.Quantized(zeros(3, 8, 32, dtype=E4M3), scale, TENSOR)}


def offsets_in_out():
    out = zeros(4, 8, dtype=F32)
    return {"out": out, "offsets": out.view(torch.int32)[0, :4]}


# An exception, what its message says, and the changes to a good call.
REFUSALS = [
    (ValueError, r"a has shape \[1, 4, 32\]; it must be \[rows, K\]", {"a": zeros(1, 4, 32)}),
    (ValueError, r"b has shape \[8, 32\]; it must be \[E, N, K\]", {"b": zeros(8, 32)}),
    (ValueError, r"b has shape \[0, 8, 32\].*from 1 to 1024", {"b": zeros(0, 8, 32)}),
    (ValueError, r"b has shape \[1025, 8, 32\].*from 1 to 1024", {"b": zeros(1025, 8, 32)}),
    (ValueError, "the same K", {"b": zeros(3, 8, 16)}),
    (ValueError, r"offsets has shape \[3\]; it must be \[4\]", {"offsets": zeros(3, dtype=torch.int32)}),
    (TypeError, "offsets has type f32; it must be i32 or i64", {"offsets": zeros(4, dtype=F32)}),
    (TypeError, "offsets is of type list", {"offsets": [0, 1, 2, 4]}),
    (TypeError, "offsets is of type NoneType", {"offsets": None}),
    (ValueError, r"bias has shape \[2, 8\]; it must be \[3, 8\] or \[8\]", {"bias": zeros(2, 8)}),
    (ValueError, r"b.scale has shape \[2\]; it must have one element, or be \[3\]", with_scale(torch.ones(2))),
    (TypeError, "b.scale has type bf16", with_scale(zeros(3))),
    (ValueError, r"out has shape \[3, 4, 8\]; it must be \[4, 8\]", {"out": zeros(3, 4, 8)}),
    (ValueError, r"residual has shape \[3, 8\]", {"residual": zeros(3, 8)}),
    (ValueError, "overlaps offsets", offsets_in_out()),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_bad_input(error, message, changes):
    out = Guarded((4, 8), BF16, "cpu").tensor
    good = {"a": zeros(4, 32), "b": zeros(3, 8, 32), "offsets": indices([0, 1, 2, 4], "cpu"), "out": out}
    with pytest.raises(error, match=message):
        sb.grouped_gemm(**good | changes)
    assert (bits(out) == POISON).all()
