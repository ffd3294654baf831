"""A trial, its inputs, and the two ways to judge it: by bits or by distance."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import samebits as sb
from samebits import reference

Array = NDArray[Any]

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
    required: bool = True  # or else a miss is only information

    @property
    def needs_h100(self) -> bool:
        """It holds a GPU to an H100's bits, as the CPU replays them or as they were recorded."""
        return self.promise.startswith(("replayable", "has the H100's bits"))


def each(operator: str, promises: Mapping[str, Any], elements: Iterable[str], *arguments: Any) -> list[Trial]:
    """A trial for each promise and element. A promise's function takes the arguments, and then the element."""
    pairs = product(promises.items(), elements)
    return [Trial(operator, name, element, partial(run, *arguments, element)) for (name, run), element in pairs]


def normal(*shape: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def encode(values: Array, kind: str) -> Any:
    """In an element or a format. A tensor's scale is fixed, so a slice of the values encodes to a slice of the bits."""
    if kind in ("E4M3", "E5M2"):
        return sb.Quantized((values / _FP8_SCALE).astype(ELEMENTS[kind]), _FP8_SCALE, "fp8_tensor")
    if kind in ELEMENTS:
        return values.astype(ELEMENTS[kind])
    return sb.quantize(values, kind, scale=0.003 if kind == "nvfp4" else None)


def same_bits(pairs: Iterable[tuple[Any, Any]]) -> Finding:
    """Each result is an array, a `Quantized` or a tuple of arrays."""
    differing = total = 0
    for first, second in (arrays for pair in pairs for arrays in zip(*map(_arrays, pair), strict=True)):
        bits = f"u{first.itemsize}"
        differing += int(np.count_nonzero(first.view(bits) != second.view(bits)))
        total += first.size
    return Finding(differing == 0, f"{differing} of {total} outputs differ")


def _arrays(x: Any) -> tuple[Array, ...]:
    return (x.data, x.scale) if isinstance(x, sb.Quantized) else x if isinstance(x, tuple) else (x,)


def within_limits(cases: Iterable[tuple[str, Array, Array, float]]) -> Finding:
    """Each case is a name, a result, its FP64 reference and a limit. Reports the one that uses most of its limit."""
    errors = []
    for name, out, exact, limit in cases:
        error = float(np.linalg.norm(reference.values(out) - exact) / np.linalg.norm(exact))
        errors.append((np.inf if np.isnan(error) else error / limit, f"{error:.1e} of {limit:.1e} allowed ({name})"))
    share, detail = max(errors)
    return Finding(share <= 1, detail)
