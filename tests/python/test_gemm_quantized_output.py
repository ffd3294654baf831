"""A quantized output is `quantize` of the FP32 result, whether the epilogue writes it or a second kernel does."""

import dataclasses
import math

import pytest
import torch

import samebits as sb
from gemm_support import (
    FORMATS,
    FP4,
    MICRO,
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    SPECIAL,
    SQUARE,
    STRIP,
    TENSOR,
    U8,
    Case,
    assert_right_in_any_layout,
    assert_same_result,
    assert_the_gpu_gives_the_cpu_bits,
    kernels,
    label,
    on,
    product,
    run,
    take_rows,
    tiles,
    tuning,
    with_tiles,
)
from support import BF16, E4M3, E5M2, F16, F32, POISON, PORTABLE, Guarded, assert_same_bits, bits, name, normal

EVERY_TILE = [product(STRIP, SQUARE, STRIP, "swiglu"), product(BF16, BF16, NVFP4), product(BF16, MXFP4, MXFP8)]
FUSED = [
    product(BF16, BF16, TENSOR),
    product(TENSOR, TENSOR, (TENSOR, E5M2), "gelu", BF16, aligned=False),
    product(F16, ROW, TENSOR, "geglu"),
    product(BF16, BF16, (STRIP, E5M2), "silu", F32, aligned=False),
    product(ROW, ROW, STRIP),
    product(STRIP, SQUARE, MXFP8, "swiglu", BF16),
    product(F16, F16, (MXFP8, E5M2), aligned=False),
    product(MXFP8, MXFP8, MXFP8, "swiglu"),
    product(BF16, SQUARE, MXFP4, aligned=False),
    product(BF16, BF16, MXFP4, "geglu_tanh", transposed=True),
    product(MXFP4, MXFP4, MXFP4, "swiglu"),
    product(NVFP4, NVFP4, NVFP4, "swiglu", F16),
    product(E4M3, E4M3, NVFP4, "relu", aligned=False),
    product(BF16, MXFP8, NVFP4),
]
IN_TWO_STEPS = [
    product(BF16, BF16, ROW),
    product(BF16, BF16, SQUARE, aligned=False),
    product(BF16, BF16, TENSOR, measured=True),
    product(BF16, MXFP4, NVFP4, measured=True),
    product(BF16, MXFP4, STRIP),
]


@pytest.mark.parametrize("variant", EVERY_TILE + FUSED + IN_TWO_STEPS, ids=label)
def test_random_calls_on_the_cpu(variant):
    assert_right_in_any_layout(variant, 4)


@with_tiles(every=EVERY_TILE, one=FUSED + IN_TWO_STEPS, sanitize=[EVERY_TILE[0], FUSED[8], FUSED[11], IN_TWO_STEPS[3]])
def test_the_gpu_gives_the_cpu_bits(variant, tile):
    assert_the_gpu_gives_the_cpu_bits(variant, tile)


def test_what_is_fused():
    for variant in EVERY_TILE + FUSED + IN_TWO_STEPS:
        second_step = any(kernel.name.startswith("quantize") for kernel in kernels(variant))
        assert second_step == (variant in IN_TWO_STEPS), label(variant)
    assert all(width >= 2 * 128 for _, width in tiles(EVERY_TILE[0]))

    def workspace(format, **options):
        return sb.runtime.gemm_workspace_bytes((100, 512), (250, 512), "bfloat16", out_format=format, **options)

    assert workspace(MXFP8) < 1024
    assert workspace(ROW) - 100 * 252 * 4 in range(1024)
    assert workspace(TENSOR) > workspace(ROW) > workspace(TENSOR, measure=False)


@pytest.mark.parametrize("b", [BF16, MXFP4], ids=name)
@pytest.mark.parametrize("format", [TENSOR, STRIP, *MICRO])
def test_special_values_and_every_magnitude(device, format, b):
    """The product is zero, so the residual is what is quantized."""
    x = normal((160, 288), "cpu", 0) * torch.logspace(-44, 37.5, 160)[:, None]
    for index, value in enumerate(SPECIAL * 8):
        x[index * 5 % 160, index * 37 % 288] = value
    x[3], x[4], x[5, :128], x[6, 16:48] = 0.0, math.nan, math.inf, -math.inf
    x[7:9] = torch.arange(-288, 288).view(2, 288) / 48  # with ties under a scale of 1
    case = Case(product(BF16, b), 0, (160, 288, 32))
    operands = on(device, torch.zeros_like(case.a)), on(device, case.b)
    for scale in [1.0, 1e-38, 3e30] if format in (TENSOR, NVFP4) else [None]:
        out = sb.gemm(
            *operands, residual=x.to(device), out_format=format, quantize_scale=scale, tuning=tuning((64, 128))
        )
        assert_same_result(out, sb.quantize(x + 0.0, format, scale=scale), f"{scale=}")


@pytest.mark.parametrize("variant", EVERY_TILE, ids=label)
def test_a_row_has_the_same_bits_at_any_m_and_place(device, variant):
    """The planner picks the tiles here."""
    case = Case(variant, 0, (3, 1024 if device == "cuda" else 128, 400))
    expected, arguments = on(device, case.expected()), case.arguments(device)
    for m in [1, 7, 64, 129] + [5000] * (device == "cuda"):
        rows = torch.arange(m, device=device) % 3
        assert_same_result(
            run(**arguments | {"a": take_rows(arguments["a"], rows)}), take_rows(expected, rows), f"{m=}"
        )


@pytest.mark.parametrize("variant", EVERY_TILE[:1], ids=label)
def test_the_result_is_ready_for_the_next_product(device, variant):
    case, down = Case(variant, 0, (70, 256, 256)), sb.quantize(normal((64, 256), "cpu", 1), SQUARE)
    expected = sb.gemm(*(on(device if PORTABLE else "cpu", x) for x in (case.expected(), down)))
    assert_same_bits(sb.gemm(run(**case.arguments(device)), on(device, down)), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 32, 64), (4, 0, 64)], ids=name)
def test_an_empty_result_still_has_its_scales(device, format, shape):
    case = Case(product(BF16, BF16, format), 0, shape)
    assert_same_result(run(**case.arguments(device)), case.expected())


@pytest.mark.parametrize("format", [TENSOR, NVFP4])
def test_the_given_scale_may_be_its_own_output(device, format):
    case = Case(product(BF16, BF16, format), 0, (5, 32, 64))
    case.quantize_scale = torch.tensor(0.01)
    expected = case.expected()
    out = on(device, dataclasses.replace(expected, data=torch.zeros_like(expected.data)))
    own = out.scale if format == TENSOR else out.global_scale
    assert_same_result(run(**case.arguments(device) | {"out": out, "quantize_scale": own}), case.expected())


def test_default_types():
    a = torch.ones(2, 32, dtype=F16)
    for format in FORMATS:
        out = sb.gemm(a, a, out_format=format)
        assert (out.data.dtype, out.shape) == (U8 if format in FP4 else E4M3, (2, 2))


def target(format=MXFP8, shape=(4, 8), **changes):
    return dataclasses.replace(sb.quantize(torch.zeros(shape), format), **changes)


def scale_over_data():
    out = target()
    return {"out": dataclasses.replace(out, scale=out.data.view(U8)[:, :1])}


# An exception, what its message says, and the changes to a good call.
REFUSALS = [
    (ValueError, "out_format is 'fp4'; it must be 'fp8_tensor' or", {"out_format": "fp4"}),
    (ValueError, "out has format mxfp8 and out_format is mxfp4", {"out_format": MXFP4}),
    (TypeError, "out is of type .*a samebits.Quantized", {"out": torch.zeros(4, 8, dtype=E4M3), "out_format": ROW}),
    (TypeError, "out has type bf16; format fp8_row needs", {"out": None, "out_format": ROW, "out_dtype": BF16}),
    (TypeError, "out has type e4m3; it must be bf16, f16 or f32", {"out": None, "out_dtype": E4M3}),
    (ValueError, "quantize_scale is given without out_format", {"out": None, "quantize_scale": 1.0}),
    (ValueError, "a scale is given for format mxfp8", {"quantize_scale": 1.0}),
    (ValueError, "the given scale is -1", {"out": target(TENSOR), "quantize_scale": -1.0}),
    (ValueError, r"the given scale has shape \[2\]", {"out": target(TENSOR), "quantize_scale": torch.ones(2)}),
    (ValueError, r"shape \[4, 7\].*must be even", {"b": torch.zeros(7, 32, dtype=BF16), "out": target(MXFP4)}),
    (ValueError, r"out has shape \[4, 8\]; it must be \[4, 4\]", {"out": target(MXFP4, (4, 16))}),
    (ValueError, r"out_scales has shape \[4, 2\].*\[4, 1\]", {"out": target(scale=torch.zeros(4, 2, dtype=U8))}),
    (TypeError, "out_scales has type f32", {"out": target(scale=torch.zeros(4, 1, dtype=F32))}),
    (ValueError, "global_scale is missing", {"out": target(NVFP4, global_scale=None)}),
    (sb.UnsupportedError, "along axis 0; it must be the last", {"out": target(axis=0)}),
    (ValueError, "last axis must have stride 1", {"out": target(data=torch.zeros(8, 4, dtype=E4M3).T)}),
    (ValueError, "out_scales at .* overlaps out", scale_over_data()),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_bad_input(error, message, changes):
    out = sb.Quantized(Guarded((4, 8), E4M3, "cpu").tensor, Guarded((4, 1), U8, "cpu").tensor, MXFP8)
    with pytest.raises(error, match=message):
        sb.gemm(**{"a": torch.zeros(4, 32, dtype=BF16), "b": torch.zeros(8, 32, dtype=BF16), "out": out} | changes)
    assert (bits(out.data) == POISON).all()
    assert (bits(out.scale) == POISON).all()
