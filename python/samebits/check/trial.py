"""A trial, its inputs, and the two ways to judge it: by bits or by distance."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import samebits as sb

Array = NDArray[Any]
Operand = Array | sb.Quantized

ELEMENTS: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "FP16": np.float16,
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E5M2": ml_dtypes.float8_e5m2,
}
_FP8_SCALE = np.array(0.043, np.float32)  # no power of two, so that applying it rounds; E4M3 then reaches 19


@dataclass(frozen=True)
class Finding:
    passed: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    operator: str
    promise: str
    element: str
    run: Callable[[], Finding]


def is_fp8(element: str) -> bool:
    return element in ("E4M3", "E5M2")


def normal(*shape: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def encode_fp8(values: Array, element: str) -> sb.Quantized:
    """Every tensor has the same scale, so a slice of the values encodes to a slice of the bits."""
    return sb.Quantized((values / _FP8_SCALE).astype(ELEMENTS[element]), _FP8_SCALE, "fp8_tensor")


def encode(values: Array, element: str) -> Operand:
    return encode_fp8(values, element) if is_fp8(element) else values.astype(ELEMENTS[element])


def decode(operand: Operand) -> Array:
    if isinstance(operand, sb.Quantized):
        return np.asarray(operand.data, np.float64) * float(operand.scale)
    return operand.astype(np.float64)


def same_bits(pairs: Iterable[tuple[Array, Array]]) -> Finding:
    differing = total = 0
    for first, second in pairs:
        bits = f"u{first.itemsize}"
        differing += int(np.count_nonzero(first.view(bits) != second.view(bits)))
        total += first.size
    return Finding(differing == 0, f"{differing} of {total} outputs differ")


def within_limits(cases: Iterable[tuple[str, Array, Array, float]]) -> Finding:
    """Each case is a name, a result, its FP64 reference and a limit. Reports the one that uses most of its limit."""
    errors = []
    for name, out, reference, limit in cases:
        error = float(np.linalg.norm(decode(out) - reference) / np.linalg.norm(reference))
        errors.append((np.inf if np.isnan(error) else error / limit, f"{error:.1e} of {limit:.1e} allowed ({name})"))
    share, detail = max(errors)
    return Finding(share <= 1, detail)
