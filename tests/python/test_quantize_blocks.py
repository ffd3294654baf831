"""The block-scaled formats. Both devices must return the reference's bits, and so each other's."""

import dataclasses
import math
import random

import ml_dtypes
import pytest
import torch

import samebits as sb
from samebits import reference
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    LAYOUTS,
    Guarded,
    assert_same_bits,
    bits,
    dequantized,
    laid_out,
    moved,
    name,
    normal,
    relative_error,
    seeds,
)

FORMATS = list(reference.BLOCK_LENGTHS)
FP4_FORMATS, MX_FORMATS = ("mxfp4", "nvfp4"), ("mxfp8", "mxfp4")
ELEMENTS = "e4m3", "e5m2"
SHAPES = [(1, 2), (64, 256), (130, 258), (258, 34), (2, 96, 4, 64), (3, 70, 2, 72), (2, 4, 2, 6, 2, 10), (2, 200, 384)]
every_format = pytest.mark.parametrize("format", FORMATS)


def uneven(shape, device, seed, dtype):
    """Magnitudes vary along every axis, so that a scale from the wrong block shows."""
    x = normal(shape, "cpu", seed)
    for axis, extent in enumerate(shape):
        x = (x.movedim(axis, -1) * 2 ** normal((extent,), "cpu", seed + axis + 1).clamp(-2, 2)).movedim(-1, axis)
    return x.to(device, dtype).contiguous()


def assert_matches_the_reference(x, format, *, axis=-1, element="e4m3", scale=None):
    result = sb.quantize(x, format, axis=axis, element=element, scale=scale)
    expected = reference.quantize(x.cpu(), format, axis=axis, element=element, scale=moved(scale, "cpu"))
    assert (result.format, result.axis, result.shape) == (format, axis, x.shape)
    if format == "nvfp4":
        assert_same_bits(result.global_scale, expected.global_scale, "global_scale")
    else:
        assert result.global_scale is None
    assert_same_bits(result.scale, expected.scale, "scale")
    assert_same_bits(result.data, expected.data, "data")
    assert_same_bits(result.dequantize(), dequantized(expected), "values")
    return result


@seeds(cpu=144, gpu=72, sanitize=12)
def test_random_features(device, seed):
    rng = random.Random(seed)
    format, dtype = FORMATS[seed % 6], [BF16, F16, F32][seed // 6 % 3]
    element = "e4m3" if format in FP4_FORMATS else ELEMENTS[seed // 18 % 2]
    shape = rng.choice(SHAPES)
    axes = [axis for axis in range(-len(shape), len(shape)) if format not in FP4_FORMATS or shape[axis] % 2 == 0]
    axis = rng.choice([-1, -2] if format == "fp8_128x128" else [-1, -1, *axes])
    layouts = [rng.choice(["dense", *LAYOUTS]) for _ in range(4)]
    given = rng.choice([None, 0.003, torch.tensor([0.02], device=device)]) if format == "nvfp4" else None
    print(f"{format=} {dtype=} {element=} {shape=} {axis=} {layouts=} {given=}")

    x = laid_out(uneven(shape, device, seed, dtype), layouts[0])
    result = assert_matches_the_reference(x, format, axis=axis, element=element, scale=given)
    stored = dataclasses.replace(
        result, data=laid_out(result.data, layouts[1]), scale=laid_out(result.scale, layouts[2])
    )
    out = Guarded(shape, dtype, device, layouts[3])
    assert_same_bits(stored.dequantize(out=out.tensor), result.dequantize().to(dtype), "values in other layouts")
    out.assert_guards_intact()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("length", [96, 70])
def test_mxfp8_along_each_axis_of_attentions_operands(device, length, axis):
    result = assert_matches_the_reference(uneven((3, length, 4, 64), device, axis, BF16), "mxfp8", axis=axis)
    assert_same_bits(result.dequantize(out_dtype=BF16).float(), result.dequantize(), "values in BF16")


@pytest.mark.sanitize
def test_rows_of_every_size_of_team(device):
    """From one thread a row to a whole thread block, and then rows that are too long to hold."""
    for length in [1, 64, 65, 200, 512, 1000, 2048, 2049, 7168, 16384, 16400, 40001]:
        print(f"{length=}")
        x = uneven((5, length), device, length, BF16)
        x[1, -1], x[2, 0], x[3, length // 2] = 300, 400, 500
        assert_matches_the_reference(x, "fp8_row")


@every_format
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=name)
def test_every_16_bit_value(device, format, dtype):
    """Ties, subnormals, signed zeros, infinities and NaN: among their like, off the binades' edges, and shuffled."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    codes = torch.cat([codes, codes.roll(5), codes[torch.randperm(2**16, generator=torch.Generator().manual_seed(1))]])
    x = (codes << 16 | codes % 3).view(F32) if dtype == F32 else codes.to(torch.int16).view(dtype)
    assert_matches_the_reference(x.to(device).view(-1, 128), format)


@pytest.mark.parametrize("global_scale", [1.0, 2.0**-140, 3e38])
def test_nvfp4_under_any_global_scale(device, global_scale):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(BF16)
    assert_matches_the_reference(x, "nvfp4", scale=global_scale)


@every_format
def test_zeros_tiny_values_and_nothing_finite(device, format):
    for entries in ([0.0, -0.0], [1e-42, 0.0], [math.inf, -math.inf], [math.nan, 1.0]):
        print(f"{entries=}")
        assert_matches_the_reference(torch.tensor([entries], device=device), format)


@every_format
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 2, 2)], ids=name)
def test_empty_tensors(device, format, shape):
    result = sb.quantize(torch.zeros(shape, dtype=BF16, device=device), format)
    assert result.dequantize().shape == shape
    assert result.scale.flatten().tolist() == ([1.0] * 3 if (format, shape) == ("fp8_row", (3, 0)) else [])
    assert format != "nvfp4" or float(result.global_scale) == 1


def test_known_answers(device):
    """Worked from the formats' definitions, without the reference."""
    x = torch.tensor([[12, -1, 0.5, 1.5, 5, -7, 10, -0.0]], device=device)
    mxfp4 = sb.quantize(x, "mxfp4")
    assert (mxfp4.scale.tolist(), mxfp4.data.tolist()) == ([[128]], [[0x97, 0x20, 0xE4, 0x86]])
    assert mxfp4.dequantize().tolist() == [[12, -1, 0, 2, 4, -8, 8, 0]]

    nvfp4 = sb.quantize(x * 224, "nvfp4")
    assert (float(nvfp4.global_scale), float(nvfp4.scale), int(nvfp4.data[0, 0])) == (1, 448, 0x97)

    mxfp8 = sb.quantize(torch.tensor([[448.0], [449.0], [0.0]], device=device), "mxfp8")
    assert (mxfp8.scale.tolist(), mxfp8.data.float().tolist()) == ([[127], [128], [0]], [[448], [224], [0]])


@pytest.mark.parametrize(
    ("format", "element", "axis"),
    [("mxfp8", E4M3, 1), ("mxfp8", E4M3, 0), ("mxfp8", E5M2, 1), ("mxfp4", torch.uint8, 1), ("nvfp4", torch.uint8, 1)],
    ids=name,
)
def test_every_element_under_every_scale(device, format, element, axis):
    codes = torch.arange(256, device=device).to(torch.uint8)
    blocks = 256 * (2 if format in FP4_FORMATS else 1) // reference.BLOCK_LENGTHS[format]
    data = codes.repeat(256, 1).movedim(1, axis).contiguous().view(element)
    scale = codes[:, None].repeat(1, blocks).movedim(1, axis).contiguous()
    x = sb.Quantized(data, scale, format, axis=axis)
    if format == "nvfp4":
        x = dataclasses.replace(x, scale=scale.view(E4M3), global_scale=torch.tensor([0.37], device=device))
    assert_same_bits(x.dequantize(), dequantized(moved(x, "cpu")))


def test_pytorchs_own_types_for_scales_and_pairs(device):
    x = sb.quantize(uneven((6, 96), device, 1, BF16), "mxfp4")
    typed = sb.Quantized(x.data.view(torch.float4_e2m1fn_x2), x.scale.view(torch.float8_e8m0fnu), "mxfp4")
    assert typed.shape == (6, 96)
    assert_same_bits(typed.dequantize(), x.dequantize())


@every_format
def test_numpy(format):
    x = uneven((6, 96), "cpu", 1, F32)
    result, expected = sb.quantize(x.numpy(), format), sb.quantize(x, format)
    assert result.data.tobytes() == bits(expected.data).numpy().tobytes()
    assert_same_bits(torch.from_numpy(result.dequantize()), expected.dequantize())
    if format in MX_FORMATS:
        typed = dataclasses.replace(result, scale=result.scale.view(ml_dtypes.float8_e8m0fnu))
        assert_same_bits(torch.from_numpy(typed.dequantize()), expected.dequantize())


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    row = uneven((1, 2**16), "cuda", 1, BF16)
    result, expected = sb.quantize(row.expand(2**15 + 3, -1), "mxfp8"), sb.quantize(row, "mxfp8")
    last = result.data[-1:], result.scale[-1:], result.dequantize(out_dtype=BF16)[-1:].float()
    assert_same_bits(last, (expected.data, expected.scale, expected.dequantize()))


@every_format
@pytest.mark.parametrize("mean", [0, 1])
def test_accuracy(format, mean):
    x = normal((256, 1024), "cpu", 1, mean)
    limit = {"mxfp4": 0.12, "nvfp4": 0.1}.get(format, 0.027)
    assert relative_error(sb.quantize(x, format).dequantize(), x.double()) < limit
