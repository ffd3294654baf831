"""Scan's trials. Their lengths cross several levels of the order of arithmetic."""

from functools import partial
from itertools import pairwise

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.trial import Finding, Trial, normal, same_bits, within_limits

LENGTH = 600_000
OFFSETS = np.array([0, 1, 1, 40, 700, 9500, 18_000, 320_000, LENGTH])


def trials(backend: Backend) -> list[Trial]:
    promises = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch, "split-invariant": split}
    promises |= {"monotonic": monotonic, "replayable": replayable}
    return [Trial("scan", promise, "FP32", partial(trial, backend)) for promise, trial in promises.items()]


def accurate(backend: Backend) -> Finding:
    inputs = {f"magnitudes, mean {mean}": np.abs(normal(LENGTH, seed=0) + mean) for mean in (0, 1)}
    return within_limits((name, backend.run(sb.scan, x), reference.scan(x), 2e-6) for name, x in inputs.items())


def repeatable(backend: Backend) -> Finding:
    return same_bits(repeats(backend, sb.scan, normal(LENGTH, seed=0)))


def batch(backend: Backend) -> Finding:
    """Each part of a vector alone, against the same as a segment, as a row and as a column."""
    x = normal(LENGTH, seed=0)
    segments = backend.run(sb.scan, x, offsets=OFFSETS)
    pairs = []
    for begin, end in pairwise(np.unique(OFFSETS).tolist()):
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
    return same_bits(replay(backend, sb.scan, x, op=op) for op in ("sum", "prod", "min", "max", "logsumexp"))
