"""GEMM's trials. Results are taken in FP32, where rounding can't hide a changed sum."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import samebits as sb
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import (
    ELEMENTS,
    Array,
    Finding,
    Trial,
    decode,
    encode,
    is_fp8,
    normal,
    same_bits,
    within_limits,
)

M, N, K = 300, 264, 1104  # several tiles each way, and a partial one


def trials(backend: Backend) -> Iterator[Trial]:
    promises = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch, "split-invariant": split}
    if not isinstance(backend, Cpu):
        promises["replayable"] = replayable
    for promise, trial in promises.items():
        for element in ELEMENTS:
            yield Trial("gemm", promise, element, partial(trial, backend, element))


def _gemm(backend: Backend, element: str, a: Array, b: Array) -> Array:
    out: Array = backend.run(sb.gemm, encode(a, element), encode(b, element), out_dtype="float32")
    return out


def accurate(backend: Backend, element: str) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        a, b = (normal(64, 16384, seed=seed) + mean for seed in (0, 1))
        reference = decode(encode(a, element)) @ decode(encode(b, element)).T
        return f"K = 16384, mean {mean}", _gemm(backend, element, a, b), reference, 5e-4 if is_fp8(element) else 2e-4

    return within_limits(map(case, (0, 1)))


def repeatable(backend: Backend, element: str) -> Finding:
    a, b = normal(M, K, seed=0), normal(N, K, seed=1)
    first = _gemm(backend, element, a, b)
    others = backend.rerun(sb.gemm, encode(a, element), encode(b, element), out_dtype="float32")
    return same_bits((first, other) for other in others)


def batch(backend: Backend, element: str) -> Finding:
    """One row alone, and at the start, middle and end of batches of strangers."""
    row, b = normal(1, K, seed=0), normal(N, K, seed=1)

    def among_strangers(rows: int) -> Array:
        a, places = normal(rows, K, seed=rows), [0, rows // 2, rows - 1]
        a[places] = row
        return _gemm(backend, element, a, b)[places]

    alone = _gemm(backend, element, row, b).repeat(3, axis=0)
    return same_bits((alone, among_strangers(rows)) for rows in (7, 64, 129, 600))


def split(backend: Backend, element: str) -> Finding:
    a, b = normal(M, K, seed=0), normal(N, K, seed=1)
    whole = _gemm(backend, element, a, b)
    parts = np.s_[:17, :], np.s_[131:, :], np.s_[:, 5:38], np.s_[70:199, 100:]
    return same_bits((whole[m, n], _gemm(backend, element, a[m], b[n])) for m, n in parts)


def replayable(backend: Backend, element: str) -> Finding:
    """With rows of zeros, subnormals and a NaN, and through `alpha`, `bias` and the rounding of the output."""
    a, b = normal(M, K, seed=0), normal(N, K, seed=1)
    a[0], a[1], a[2, 3] = 0.0, -0.0, np.nan
    a[3:40] *= np.logspace(-1, -40, 37, dtype=np.float32)[:, None]
    operands = encode(a, element), encode(b, element)
    calls = {"out_dtype": "float32"}, {"alpha": 0.37, "bias": normal(N, seed=2)}
    return same_bits((backend.run(sb.gemm, *operands, **call), sb.gemm(*operands, **call)) for call in calls)
