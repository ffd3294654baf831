"""quantize and Quantized, with one scale for the tensor."""

import math
import random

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
    assert_same_bits,
    dequantized,
    laid_out,
    moved,
    name,
    normal,
    random_operand,
    seeds,
)

ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2}
every_element = pytest.mark.parametrize("element", ELEMENTS)


@seeds(cpu=36, gpu=36, sanitize=6)
def test_random_features(device, seed):
    rng = random.Random(seed)
    dtype, element = [BF16, F16, F32][seed % 3], list(ELEMENTS)[seed % 2]
    shape = rng.choice([(), (1,), (4099,), (37, 129), (64, 256), (3, 5, 7, 16), (2, 3, 2, 3, 2, 5), (1500, 1031)])
    layout, given = rng.choice(LAYOUTS), rng.choice([None, None, 0.013, torch.tensor([0.004], device=device)])
    print(f"{dtype=} {element=} {shape=} {layout=} {given=}")
    x = laid_out(normal(shape, device, seed).to(dtype), layout)

    result = sb.quantize(x, "fp8_tensor", scale=given, element=element)
    expected = reference.quantize(x.cpu(), "fp8_tensor", scale=moved(given, "cpu"), element=element)
    assert (result.format, result.shape) == ("fp8_tensor", shape)
    assert_same_bits(result.scale, expected.scale, "scale")
    assert_same_bits(result.data, expected.data, "data")
    assert_same_bits(result.dequantize(), dequantized(expected), "values")


@every_element
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.emulate)], ids=name)
def test_every_16_bit_value(device, dtype, element):
    """Ties, subnormals, signed zeros, infinities and NaN among them."""
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    data = sb.quantize(x, "fp8_tensor", scale=1.0, element=element).data.cpu()
    is_nan = x.isnan().cpu()
    assert torch.equal(data.float().isnan(), is_nan)
    assert_same_bits(data[~is_nan], reference.quantize(x.cpu(), "fp8_tensor", scale=1.0, element=element).data[~is_nan])


@pytest.mark.emulate
@every_element
def test_every_fp8_value_dequantizes(device, element):
    data = torch.arange(256, device=device).to(torch.uint8).view(ELEMENTS[element])
    values = sb.Quantized(data, torch.tensor(0.3, device=device), "fp8_tensor").dequantize()
    torch.testing.assert_close(values.cpu(), data.cpu().float() * 0.3, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("entries", "scale"),
    [
        ([], 1.0),
        ([0.0, -0.0], 1.0),
        ([math.nan, math.inf], 1.0),
        ([math.nan, -896.0, -math.inf, 3.0], 2.0),
        ([1e-42], torch.finfo(F32).smallest_normal),
    ],
)
def test_a_measured_scale_is_finite_and_normal(device, entries, scale):
    assert float(sb.quantize(torch.tensor(entries, device=device), "fp8_tensor").scale) == scale


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_checkpoints_scale_may_have_any_shape(device, shape):
    x = random_operand((16, 32), E4M3, device, 1)
    stored = sb.Quantized(x.data, x.scale.reshape(shape), "fp8_tensor")
    assert_same_bits(stored.dequantize(), x.dequantize())
    assert_same_bits(sb.gemm(stored, stored), sb.gemm(x, x))
