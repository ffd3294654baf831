"""The emulated GPU against an H100's records, and the stand-ins for instructions that older GPUs lack."""

import json

import pytest
import torch

import emulation
import samebits as sb
from golden import CASES, record_path, run
from samebits import reference
from samebits.check.recorded import checksum
from support import BF16, E4M3, E5M2, F16, F32, assert_same_bits, dequantized, name, normal

pytestmark = pytest.mark.emulate
needs_emulation = pytest.mark.skipif(not emulation.active(), reason="needs --emulate")


@needs_emulation
@pytest.mark.parametrize("operator", ["gdn", "layers", "quantize"])
def test_kernels_return_what_they_did_on_an_h100(operator):
    recorded = json.loads(record_path(operator).read_text())["checksums"]
    for case in list(CASES[operator])[::8]:
        assert checksum(run(operator, case, "cpu")) == recorded[case], case


@needs_emulation
def test_real_cpu_launches_nothing():
    x = normal((4, 64), "cpu", 0).to(BF16)
    before = emulation.launches()
    with emulation.real_cpu():
        expected = sb.quantize(x, "fp8_tensor", scale=1.0)
    assert emulation.launches() == before
    assert_same_bits(sb.quantize(x, "fp8_tensor", scale=1.0).data, expected.data)
    assert emulation.launches() == before + 1


@needs_emulation
def test_a_comparison_finds_other_bits():
    """The two back ends compute the slope of SiLU in different ways."""
    grad, x, weight = normal((1, 40, 16), "cpu", 0), normal((1, 40, 16), "cpu", 1), normal((16, 4), "cpu", 2)
    state = torch.zeros(1, 16, 3)
    with emulation.compared(), pytest.raises(RuntimeError, match=r"(?s)on the CPU.*causal_conv1d_backward"):
        sb.causal_conv1d_backward(grad, x, weight, state, activation="silu")


def assert_encodes(x, element):
    with emulation.compared():
        data = sb.quantize(x, "fp8_tensor", scale=1.0, element=element).data
    numbers = ~x.isnan()
    assert torch.equal(data.float().isnan(), ~numbers)
    assert_same_bits(data[numbers], reference.quantize(x, "fp8_tensor", scale=1.0, element=element).data[numbers])


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("source", [BF16, F16], ids=name)
def test_fp8_of_every_16_bit_value(source, element):
    assert_encodes(torch.arange(-(2**15), 2**15).to(torch.int16).view(source), element)


@pytest.mark.parametrize(("element", "dtype"), [("e4m3", E4M3), ("e5m2", E5M2)], ids=["e4m3", "e5m2"])
def test_fp8_of_every_tie_and_its_neighbours(element, dtype):
    values = torch.arange(128).to(torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])  # the first that saturates
    ties = ((values[:-1] + values[1:]) / 2).view(torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1]).view(F32)
    assert_encodes(torch.cat([near, -near]), element)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=name)
def test_every_fp8_code_widens(dtype):
    codes = sb.Quantized(torch.arange(256).to(torch.uint8).view(dtype), torch.tensor(1.0), "fp8_tensor")
    assert_same_bits(codes.dequantize(), dequantized(codes))
