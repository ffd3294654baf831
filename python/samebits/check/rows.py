"""The trials of the row operators and the sampler. Results are taken in FP32, where rounding can't hide a change."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.rows_backward import trials as backward_trials
from samebits.check.trial import ELEMENTS, Array, Finding, Trial, normal, same_bits, within_limits

LENGTHS = 128, 4096, 50000  # for a few lanes, a block and a cluster
OPTIONS: dict[str, dict[str, Any]] = {
    "rms_norm": {"out_dtype": "float32"},
    "activation": {"kind": "swiglu", "out_dtype": "float32"},
    "softmax": {"out_dtype": "float32"},
    "log_softmax": {"out_dtype": "float32"},
    "top_k": {"k": 8},
    "sample": {"seeds": 1, "positions": 2, "temperature": 0.7, "top_k": 100, "top_p": 0.9, "return_logprobs": True},
}


def trials(backend: Backend) -> Iterator[Trial]:
    for operator in OPTIONS:
        accuracy = {"top_k": as_a_stable_sort, "sample": distributed}.get(operator, accurate)
        promises = {"accurate": accuracy, "repeatable": repeatable, "batch-invariant": batch}
        if operator == "sample":
            promises["scored again"] = scored_again
        for promise, trial in (promises | {"replayable": replayable}).items():
            yield Trial(operator, promise, "BF16", partial(trial, backend, operator))
    yield from backward_trials(backend)


def _rows(count: int, length: int, seed: int = 0, mean: int = 0) -> Array:
    return (normal(count, length, seed=seed) + mean).astype(ELEMENTS["BF16"])


def _run(backend: Backend, operator: str, x: Array, **options: Any) -> Any:
    return backend.run(getattr(sb, operator), x, **OPTIONS[operator] | options)


def accurate(backend: Backend, operator: str) -> Finding:
    def case(count: int, length: int, mean: int) -> tuple[str, Array, Array, float]:
        x = _rows(count, length, mean=mean)
        exact = reference.activation(x, "swiglu") if operator == "activation" else getattr(reference, operator)(x)
        return f"rows of {length}, mean {mean}", _run(backend, operator, x), exact, 2e-6

    return within_limits(case(*shape, mean) for shape in ((64, 128), (1, 2**20)) for mean in (0, 1))


def as_a_stable_sort(backend: Backend, operator: str) -> Finding:
    def case(x: Array) -> tuple[Any, Any]:
        largest, order = reference.top_k(x, **OPTIONS[operator])
        return (largest.astype(x.dtype), order), _run(backend, operator, x)

    return same_bits(case(_rows(5, length)) for length in LENGTHS)


def distributed(backend: Backend, operator: str) -> Finding:
    """Pearson's test of the 10 tokens that top-k keeps. A true sampler exceeds the limit for one seed in 10000."""
    row, draws, limit = _rows(1, 32), 20000, 33.7
    tokens, _ = _run(backend, operator, row.repeat(draws, axis=0), positions=np.arange(draws), top_k=10, top_p=None)
    expected = draws * reference.distribution(row[0], temperature=OPTIONS[operator]["temperature"], top_k=10)
    seen, expected = np.count_nonzero(tokens == np.argwhere(expected), axis=1), expected[expected > 0]
    statistic, strays = float(np.sum((seen - expected) ** 2 / expected)), draws - int(seen.sum())
    return Finding(statistic < limit and not strays, f"χ² {statistic:.1f} of {limit} allowed; {strays} stray tokens")


def repeatable(backend: Backend, operator: str) -> Finding:
    runs = (repeats(backend, getattr(sb, operator), _rows(9, length), **OPTIONS[operator]) for length in LENGTHS)
    return same_bits(pair for pairs in runs for pair in pairs)


def batch(backend: Backend, operator: str) -> Finding:
    """The last of 40 rows, and that row alone."""

    def pair(x: Array) -> tuple[Any, Any]:
        whole, alone = _run(backend, operator, x), _run(backend, operator, x[-1:])
        return tuple(part[-1:] for part in whole) if isinstance(whole, tuple) else whole[-1:], alone

    return same_bits(pair(_rows(40, length)) for length in LENGTHS)


def scored_again(backend: Backend, operator: str) -> Finding:
    """A sampled token's log-probability is the one that `log_softmax` gives it."""
    x = _rows(9, LENGTHS[-1])
    tokens, logprobs = _run(backend, operator, x)
    scores = _run(backend, "log_softmax", x, index=tokens, temperature=OPTIONS[operator]["temperature"])
    return same_bits([(logprobs, scores)])


def replayable(backend: Backend, operator: str) -> Finding:
    """With zeros, subnormals, infinities and a NaN."""

    def pair(x: Array) -> tuple[Any, Any]:
        x[0], x[1, 3], x[2, ::2], x[3, 5] = -0.0, np.nan, -np.inf, np.inf
        x[4] = reference.values(x[4]) * 1e-39
        return replay(backend, getattr(sb, operator), x, **OPTIONS[operator])

    return same_bits(pair(_rows(9, length)) for length in LENGTHS)
