"""The trials of the backward passes of the row operators, `rope` and `embedding`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.trial import Array, Finding, Trial, encode, normal, same_bits, within_limits

_OPERATORS = "rms_norm", "activation", "softmax", "log_softmax", "rope", "embedding"
_REPLAYABLE = "activation", "embedding"
_TOKENS = 300  # more than a norm's weight has chains
_LIMIT = 2.5e-3  # a little more than rounding to BF16 alone gives


def trials(backend: Backend) -> Iterator[Trial]:
    for operator in _OPERATORS:
        promises = {"accurate": accurate, "repeatable": repeatable}
        if operator != "embedding":  # which has no gradient for each token
            promises["batch-invariant"] = batch
        if operator in _REPLAYABLE:
            promises["replayable"] = replayable
        name = f"{operator}_backward"
        yield from (Trial(name, promise, "BF16", partial(trial, backend, name)) for promise, trial in promises.items())


def _arguments(operator: str, first: int = 0) -> dict[str, Any]:
    """For the tokens from `first` on."""

    def new(*shape: int, seed: int) -> Any:
        return encode(normal(_TOKENS, *shape, seed=seed), "BF16")[first:]

    numbers = np.arange(first, _TOKENS) ** 2
    if operator == "embedding_backward":
        return {"grad": new(256, seed=0), "ids": numbers % 600, "num_embeddings": 600}
    if operator == "rope_backward":
        heads = {name: new(4, 64, seed=seed) for seed, name in enumerate(("grad_q", "grad_k", "q", "k"))}
        weights = {"q_weight": normal(64, seed=4), "k_weight": normal(64, seed=5)}
        return heads | weights | {"positions": numbers, "rotary": sb.Rotary(64)}
    x = new(2176, seed=0)
    if operator == "activation_backward":
        return {"grad": new(1088, seed=1), "x": x, "kind": "swiglu"}
    if operator == "log_softmax_backward":
        return {"grad": new(seed=1), "x": x, "index": numbers % 2176}
    weight = {"weight": normal(2176, seed=2)} if operator == "rms_norm_backward" else {}
    return {"grad": new(2176, seed=1), "x": x} | weight


def _call(library: Any, operator: str) -> Any:
    """The operator, with its results in a tuple that has no `None`."""

    def call(*operands: Any, **options: Any) -> tuple[Array, ...]:
        result = getattr(library, operator)(*operands, **options)
        return tuple(part for part in result if part is not None) if isinstance(result, tuple) else (result,)

    return call


def accurate(backend: Backend, operator: str) -> Finding:
    arguments = _arguments(operator)
    pairs = zip(backend.run(_call(sb, operator), **arguments), _call(reference, operator)(**arguments), strict=True)
    return within_limits((f"result {i}", out, exact, _LIMIT) for i, (out, exact) in enumerate(pairs))


def repeatable(backend: Backend, operator: str) -> Finding:
    return same_bits(repeats(backend, _call(sb, operator), **_arguments(operator)))


def batch(backend: Backend, operator: str) -> Finding:
    """The last token's first gradient, and that of this token alone."""
    whole, alone = (backend.run(_call(sb, operator), **_arguments(operator, first))[0] for first in (0, _TOKENS - 1))
    return same_bits([(whole[-1:], alone)])


def replayable(backend: Backend, operator: str) -> Finding:
    return same_bits([replay(backend, _call(sb, operator), **_arguments(operator))])
