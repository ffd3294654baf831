"""Every back end returns the bits that an H100 returned. record_golden.py regenerates the records."""

import functools
import json
import re

import pytest

import record_golden
import samebits as sb
from golden import CASES, RECORDS, record_path, run
from samebits.check import recorded
from samebits.check.recorded import checksum
from support import PORTABLE

# The cases in which Hopper's tensor core multiplies FP8. The portable back end widens it, and has bits of its own.
FP8_PRODUCTS = re.compile(r"gemm-e\dm\d-|gemm_fusion-fp8_\w+-fp8_|moe-fp8_|model-\w+-fp8_|attention-E\dM\d-")
# A dense model, one with experts and a hybrid, which share most of their kernels.
EMULATED = "model-llama", "model-mixtral", "model-qwen3_5_text"


@functools.cache
def record(operator):
    return json.loads(record_path(operator).read_text())


def marks_of(name, device):
    return [pytest.mark.gpu] if device == "cuda" else [pytest.mark.emulate] * (name in EMULATED)


def test_every_operator_has_a_record_and_no_other_does():
    assert {*RECORDS.glob("*.json"), *recorded.RECORDS.glob("*.json")} == set(map(record_path, CASES))


@pytest.mark.parametrize("operator", CASES)
def test_the_record_is_current(operator):
    assert record(operator)["numerics_version"] == sb.numerics_version
    assert record(operator)["checksums"].keys() == CASES[operator].keys()


@pytest.mark.parametrize(
    ("operator", "name", "device"),
    [
        pytest.param(operator, name, device, id=f"{name}-{device}", marks=marks_of(name, device))
        for operator in CASES
        for name in CASES[operator]
        # `samebits check` holds the CPU to the cases in the package, and test_check.py runs it.
        for device in (["cuda"] if operator in recorded.CASES else ["cpu", "cuda"])
    ],
)
def test_bits_match_the_h100(operator, name, device):
    if PORTABLE and FP8_PRODUCTS.match(name):
        pytest.skip("the portable back end multiplies FP8 in 16 bits")
    assert checksum(run(operator, name, device)) == record(operator)["checksums"][name]


def test_one_operator_is_recorded_in_another_folder(device, tmp_path):
    record_golden.record("quantize", device, record("quantize")["gpu"], tmp_path / "new")
    (written,) = (tmp_path / "new").iterdir()
    assert written.read_text() == (RECORDS / written.name).read_text()
