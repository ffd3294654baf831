"""The trials of `rope`, `route` and `merged_gemm`. Each takes a row for each token first."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.trial import Array, Finding, Trial, encode, normal, same_bits, within_limits

_TOKENS = 40
_ROTARY = sb.Rotary(128, 500000.0, scaling="llama3", factor=8.0, original_length=8192)
_LIMITS = {"rope": 2e-3, "route": 1e-6, "merged_gemm": 2e-3}


def trials(backend: Backend) -> Iterator[Trial]:
    promises = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch, "replayable": replayable}
    for operator in _LIMITS:
        for promise, trial in promises.items():
            yield Trial(operator, promise, "BF16", partial(trial, backend, operator))


def _operands(operator: str, tokens: slice = slice(None)) -> tuple[Any, ...]:
    def new(*shape: int) -> Any:
        return encode(normal(*shape, seed=sum(shape)), "BF16")

    if operator == "rope":
        return new(_TOKENS, 8, 128)[tokens], new(_TOKENS, 2, 128)[tokens], np.arange(_TOKENS)[tokens] ** 4, _ROTARY
    if operator == "route":
        return new(_TOKENS, 128)[tokens], 8
    return new(_TOKENS, 512)[tokens], new(512, 512), new(128, 512), new(64, 512)


def _results(result: Any) -> tuple[Array, ...]:
    return result if isinstance(result, tuple) else (result,)


def accurate(backend: Backend, operator: str) -> Finding:
    operands = _operands(operator)
    pairs = zip(
        *map(_results, (backend.run(getattr(sb, operator), *operands), getattr(reference, operator)(*operands))),
        strict=True,
    )
    return within_limits((f"result {i}", out, exact, _LIMITS[operator]) for i, (out, exact) in enumerate(pairs))


def repeatable(backend: Backend, operator: str) -> Finding:
    return same_bits(repeats(backend, getattr(sb, operator), *_operands(operator)))


def batch(backend: Backend, operator: str) -> Finding:
    """The last token, and that token alone."""
    whole, alone = (
        _results(backend.run(getattr(sb, operator), *_operands(operator, slice(first, None)))) for first in (0, -1)
    )
    return same_bits([(tuple(part[-1:] for part in whole), alone)])


def replayable(backend: Backend, operator: str) -> Finding:
    return same_bits([replay(backend, getattr(sb, operator), *_operands(operator))])
