"""The portable GEMM: each of its paths, on a GPU or the emulated one, and the arithmetic of its FP8 products."""

import itertools

import pytest
import torch

import emulation
import samebits as sb
from gemm_gradient_support import drawn, gradients
from gemm_support import (
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    SQUARE,
    STRIP,
    U8,
    Case,
    label,
    on,
    product,
    scaled_operand,
    tuning,
)
from samebits import reference
from support import BF16, E4M3, E5M2, F16, F32, PORTABLE, assert_same_bits, indices, name, relative_error

# Between them they have every option, on tiles with and without producer warps.
KERNELS = [
    (product(BF16, BF16, activation="swiglu", residual=BF16), (128, 256)),
    (product(F16, F16, F32, transposed=True, grouped=True), (128, 128)),
    (product(BF16, BF16, STRIP), (64, 128)),
    (product(BF16, BF16, MXFP4, "relu", aligned=False), (32, 64)),
    (product(BF16, BF16), (16, 16)),
    (product(STRIP, SQUARE, STRIP, "swiglu", grouped=True), (64, 256)),
    (product(ROW, (ROW, E5M2), F32), (128, 128)),
    (product(BF16, SQUARE, F32, aligned=False), (16, 16)),
    (product(BF16, MXFP4, BF16, "swiglu", grouped=True), (16, 32)),
    (product(NVFP4, NVFP4, NVFP4), (16, 64)),
    (product(F16, MXFP8, F32), (64, 64)),
]


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=[pytest.mark.emulate, pytest.mark.skipif(not emulation.active(), reason="emulated")]),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not PORTABLE, reason="not a portable GPU")]),
    ]
)
def device(request):
    return request.param


@pytest.mark.sanitize
@pytest.mark.parametrize(("variant", "tile"), KERNELS, ids=[f"{label(row[0])}-{name(row[1])}" for row in KERNELS])
def test_it_gives_the_cpu_bits(variant, tile, device):
    """First with ragged tiles, of which a block takes several. Then K wraps the ring, and ends within a stage."""
    # Only an unaligned kernel takes rows that end within 16 bytes.
    multiple = {U8: 32, E4M3: 16, E5M2: 16}.get(variant.types[1], 8) if variant.aligned else 1
    short, long = (k + -k % multiple for k in (70, 1394 if tile[0] == 16 else 450))
    case = Case(variant, 0, (tile[0] + 19, tile[1] + 5, short))
    case.assert_gives(case.expected(), device, tuning(tile, max_sms=2))
    case = Case(variant, 1, (3, 8, long), [3])
    case.assert_gives(case.expected(), device, tuning(tile))


def test_fp8_sums_are_those_of_fp16_and_are_promoted_after_each_128(device):
    """FP64 holds the product of these scales and a partial sum, and the totals too, so rounding it once is an FMA."""
    a, b = scaled_operand((20, 400), E4M3, STRIP, 0), scaled_operand((24, 400), E5M2, STRIP, 1)
    a, b = (sb.Quantized(x.data, x.scale.to(E4M3).float(), STRIP) for x in (a, b))
    total = torch.zeros(20, 24)
    for block, pieces in enumerate(zip(a.data.to(F16).split(128, 1), b.data.to(F16).split(128, 1), strict=True)):
        with emulation.real_cpu():
            partial = sb.gemm(*pieces, out_dtype=F32)
        total = (partial.double() * a.scale[:, block].outer(b.scale[:, block]) + total).float()
    assert relative_error(total, reference.gemm(a, b)) < 1e-6
    for tile in (64, 128), (16, 32):
        with emulation.uncompared():
            assert_same_bits(sb.gemm(on(device, a), on(device, b), out_dtype=F32, tuning=tuning(tile)), total)


def test_weight_gradients(device):
    """The groups start and end within stages, one is empty, and the rows outside them hold NaN."""
    grad, x, total = drawn({"grad": (420, 72), "x": (420, 40), "total": (3, 72, 40)}, BF16, "cpu").values()
    offsets, total, choice = (3, 20, 20, 411), total.float(), tuning((64, 64))
    grad[:3] = x[411:] = torch.nan
    groups = [slice(*ends) for ends in itertools.pairwise(offsets)]
    with emulation.real_cpu():
        each = torch.stack([sb.gemm(grad[rows].mT, x[rows].mT, out_dtype=F32) for rows in groups])
    grad, x, out = grad.to(device), x.to(device), total.to(device, copy=True)
    sb.grouped_gemm_weight_backward(grad, x, indices(offsets, device), residual=out, out=out, tuning=choice)
    assert_same_bits(out, total + each)
    assert_same_bits(sb.gemm(grad[groups[2]].mT, x[groups[2]].mT, out_dtype=F32, tuning=tuning((32, 64))), each[2])


def test_merged_products_and_the_preactivation(device):
    a, b = drawn({"a": (19, 72), "b": (128, 72)}, BF16, "cpu").values()
    with emulation.real_cpu():
        plain, gated = sb.gemm(a, b), sb.gemm(a, b, activation="swiglu")
    a, b = a.to(device), b.to(device)
    assert_same_bits(sb.merged_gemm(a, *b.split((72, 16, 40)), tuning=tuning((16, 32), scheduler="queue")), plain)
    got = sb.merged_gemm_forward(a, *b.split(64), activation="swiglu", tuning=tuning((16, 64), scheduler="fixed"))
    assert_same_bits(got, (gated, plain))


def test_a_layer_of_experts_and_its_gradients(device):
    shapes = {"x": (9, 72), "w_gate_up": (3, 80, 72), "w_down": (3, 72, 40), "expert_weights": (9, 2)}
    inputs, ids = drawn(shapes, BF16, "cpu", 0.3), torch.arange(18).view(9, 2) % 4

    def run(device):
        own = {key: x.to(device) for key, x in inputs.items()}
        return tuple(gradients(sb.moe, own, expert_ids=ids.to(device), tuning=tuning((32, 64))).values())

    with emulation.real_cpu():
        expected = run("cpu")
    assert_same_bits(run(device), expected)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (tuning(cluster=(2, 1)), "clusters of 2x1, but the portable kernels have no clusters"),
        (tuning(cluster=(1, 1), fallback=(1, 1)), "a fallback of 1x1, but the portable kernels have no clusters"),
        (tuning((192, 128)), "is 192x128, but for these operands it must be one of 128x256, 128x128"),
    ],
    ids=["cluster", "fallback", "tile"],
)
def test_a_tuning_for_hopper_is_refused(choice, message):
    x = sb.ArraySpec((64, 64), "bfloat16")
    assert message in sb.supports(sb.gemm, x, x, tuning=choice, arch="sm_80").reason
