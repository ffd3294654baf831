"""Scan's trials. Their lengths cross several levels of the order of arithmetic."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

import samebits as sb
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import Finding, Trial, normal, same_bits, within_limits

LENGTH = 600_000
OFFSETS = np.array([0, 1, 1, 40, 700, 9500, 18_000, 320_000, LENGTH])


def trials(backend: Backend) -> Iterator[Trial]:
    promises = {
        "accurate": accurate,
        "repeatable": repeatable,
        "batch-invariant": batch,
        "split-invariant": split,
        "monotonic": monotonic,
    }
    if not isinstance(backend, Cpu):
        promises["replayable"] = replayable
    for promise, trial in promises.items():
        yield Trial("scan", promise, "FP32", partial(trial, backend))


def accurate(backend: Backend) -> Finding:
    inputs = {mean: np.abs(normal(LENGTH, seed=0) + mean) for mean in (0, 1)}
    return within_limits(
        (f"magnitudes, mean {mean}", backend.run(sb.scan, x), np.cumsum(x, dtype=np.float64), 2e-6)
        for mean, x in inputs.items()
    )


def repeatable(backend: Backend) -> Finding:
    x = normal(LENGTH, seed=0)
    first = backend.run(sb.scan, x)
    return same_bits((first, other) for other in backend.rerun(sb.scan, x))


def batch(backend: Backend) -> Finding:
    """Each part of a vector alone, against the same as a segment, as a row and as a column."""
    x = normal(LENGTH, seed=0)
    segments = backend.run(sb.scan, x, offsets=OFFSETS)
    pairs = []
    for begin, end in pairwise(np.unique(OFFSETS)):
        alone, rows = backend.run(sb.scan, x[begin:end]), normal(5, end - begin, seed=1)
        rows[3] = x[begin:end]
        among = segments[begin:end], backend.run(sb.scan, rows)[3], backend.run(sb.scan, rows.T, axis=0)[:, 3]
        pairs += [(alone, other) for other in among]
    return same_bits(pairs)


def split(backend: Backend) -> Finding:
    x = normal(LENGTH, seed=0)
    whole = backend.run(sb.scan, x)
    return same_bits((whole[:end], backend.run(sb.scan, x[:end])) for end in OFFSETS[2:])


def monotonic(backend: Backend) -> Finding:
    """Over weights of widely different sizes, half of them zero."""
    weights = np.exp(4 * normal(LENGTH, seed=0)) * (normal(LENGTH, seed=1) > 0)
    steps = np.diff(backend.run(sb.scan, weights))
    wrong = int(np.count_nonzero(np.where(weights[1:] == 0, steps != 0, ~(steps >= 0))))
    return Finding(wrong == 0, f"{wrong} of {steps.size} steps fall, or rise on a zero")


def replayable(backend: Backend) -> Finding:
    """Every operator, with subnormals, an infinity and a NaN."""
    x = normal(4, 30_000, seed=0) / 100 + 1
    x[1] *= 1e-42
    x[2, 20_000], x[3, 25_000] = np.inf, np.nan
    operators = "sum", "prod", "min", "max", "logsumexp"
    return same_bits((backend.run(sb.scan, x, op=op), sb.scan(x, op=op)) for op in operators)  # type: ignore[arg-type]
