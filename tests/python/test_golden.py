"""Every back end returns the bits that an H100 returned. record_golden.py regenerates the record."""

import json

import pytest

import samebits as sb
from golden_cases import CASES, CHECKSUMS, checksum, run


@pytest.fixture(scope="module")
def record():
    return json.loads(CHECKSUMS.read_text())


def test_the_record_is_current(record):
    assert record["numerics_version"] == sb.numerics_version
    assert record["checksums"].keys() == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_bits_match_the_h100(name, device, record):
    assert checksum(run(name, device)) == record["checksums"][name]
