"""The trials of Gated DeltaNet and its convolution. Each compares the state that a call leaves, beside its output."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, Updated, repeats, replay, with_state
from samebits.check.trial import ELEMENTS, Array, Finding, Trial, normal, same_bits, within_limits
from samebits.ops.conv import causal_conv1d_backward
from samebits.ops.gdn import gdn_backward

HEADS, DIM, CHANNELS = 2, 128, 520


@dataclass(frozen=True)
class _Subject:
    """An operator on one type, and a back end. A call's operands are its packed tokens, and then the state."""

    backend: Backend
    operator: Callable[..., Array]
    element: str

    def operands(self, tokens: int, sequences: int, *, seed: int = 0, mean: int = 0) -> list[Array]:
        dtype = ELEMENTS[self.element]
        if self.operator in (sb.causal_conv1d, causal_conv1d_backward):
            return [normal(*shape, seed=seed).astype(dtype) for shape in ((tokens, CHANNELS), (sequences, CHANNELS, 3))]
        vectors = [normal(tokens, heads, DIM, seed=seed + i) + mean for i, heads in enumerate((1, 1, HEADS))]
        g, beta = 1 / (1 + np.exp(normal(2, tokens, HEADS, seed=seed + 3)))
        return [*(each.astype(dtype) for each in vectors), -g / 8, beta, normal(sequences, HEADS, DIM, DIM, seed=seed)]

    def run(self, operands: list[Array], lengths: list[int], how: Callable[..., Any] | None = None) -> Any:
        """The output and the state, or the pairs of them that `how` gives: `repeats` or `replay`."""
        *tokens, state = operands
        options: dict[str, Any] = {"offsets": np.cumsum([0, *lengths])}
        if self.operator is sb.causal_conv1d:
            tokens.append(normal(CHANNELS, 4, seed=9))
            options["activation"] = "silu"
        method = partial(how, self.backend) if how else self.backend.run
        return method(with_state(self.operator), *tokens, Updated(state), **options)

    def backward(self, operands: list[Array], lengths: list[int]) -> tuple[list[Array], dict[str, Any]]:
        """The arguments of a backward operator. The output's gradient is made of the tokens, and so moves with them."""
        *tokens, state = operands
        options: dict[str, Any] = {"offsets": np.cumsum([0, *lengths])}
        if self.operator is gdn_backward:
            return [np.roll(tokens[2], 1, -1), *operands], options
        weight = normal(CHANNELS, 4, seed=9)
        return [np.roll(tokens[0], 1, -1), *tokens, weight, state], options | {"activation": "silu"}


def trials(backend: Backend) -> Iterator[Trial]:
    for operator in sb.gdn_decode, sb.gdn_prefill, sb.causal_conv1d:
        promises = {"repeatable": repeatable, "batch-invariant": batch, "split-invariant": split}
        if operator is not sb.causal_conv1d:
            promises = {"accurate": accurate, **promises}
        promises["replayable"] = replayable
        for (promise, trial), element in itertools.product(promises.items(), ("BF16", "FP16")):
            yield Trial(operator.__name__, promise, element, partial(trial, _Subject(backend, operator, element)))
    for backward in gdn_backward, causal_conv1d_backward:
        promises = {"accurate": gradients_accurate, "repeatable": gradients_repeat, "batch-invariant": gradients_batch}
        for promise, trial in promises.items():
            yield Trial(backward.__name__, promise, "BF16", partial(trial, _Subject(backend, backward, "BF16")))


def accurate(subject: _Subject) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        operands = subject.operands(512, 1, mean=mean)
        operands[3][:] = np.log([0.9999, 0.5])
        limit = 4e-3 if subject.operator is sb.gdn_decode else 1e-2
        exact, _ = reference.gdn_decode(*operands, offsets=[0, 512])
        return f"decay 0.9999 and 0.5, mean {mean}", subject.run(operands, [512])[0], exact, limit

    return within_limits(map(case, (0, 1)))


def repeatable(subject: _Subject) -> Finding:
    return same_bits(subject.run(subject.operands(200, 3), [130, 1, 69], repeats))


def batch(subject: _Subject) -> Finding:
    """One sequence alone, and among few and many strangers."""
    own = subject.operands(70, 1)
    alone = subject.run(own, [70])

    def among_strangers(before: list[int], after: list[int]) -> tuple[Array, Array]:
        lengths, rows = [*before, 70, *after], slice(sum(before), sum(before) + 70)
        operands = subject.operands(sum(lengths), len(lengths), seed=len(lengths))
        for tokens, mine in zip(operands[:-1], own[:-1], strict=True):
            tokens[rows] = mine
        operands[-1][len(before)] = own[-1][0]
        out, state = subject.run(operands, lengths)
        return out[rows], state[len(before), None]

    batches = among_strangers([], [3]), among_strangers([65, 0] + [1] * 70, [4, 100])
    return same_bits((alone, results) for results in batches)


def split(subject: _Subject) -> Finding:
    *tokens, state = operands = subject.operands(200, 1)
    cuts = (0, 64, 192, 200) if subject.operator is sb.gdn_prefill else (0, 1, 2, 6, 99, 199, 200)
    outs = []
    for start, end in itertools.pairwise(cuts):
        out, state = subject.run([*(each[start:end] for each in tokens), state], [end - start])
        outs.append(out)
    return same_bits([(subject.run(operands, [200]), (np.concatenate(outs), state))])


def replayable(subject: _Subject) -> Finding:
    """With a token of zeros, and a state of subnormals."""
    operands = subject.operands(100, 3)
    operands[0][7] = 0
    operands[-1][1] *= 1e-39
    return same_bits([subject.run(operands, [4, 1, 95], replay)])


def gradients_accurate(subject: _Subject) -> Finding:
    operands, options = subject.backward(subject.operands(150, 2, mean=1), [140, 10])
    found = subject.backend.run(subject.operator, *operands, **options)
    exact = getattr(reference, subject.operator.__name__)(*operands, **options)
    names = ("q", "k", "v", "g", "beta") if subject.operator is gdn_backward else ("x", "weight")
    return within_limits(zip(names, found, exact, itertools.repeat(6e-3), strict=False))


def gradients_repeat(subject: _Subject) -> Finding:
    operands, options = subject.backward(subject.operands(100, 3), [70, 1, 29])
    return same_bits(repeats(subject.backend, subject.operator, *operands, **options))


def gradients_batch(subject: _Subject) -> Finding:
    """One sequence among strangers, and alone."""
    *tokens, state = together = subject.operands(100, 3)

    def of_tokens(operands: list[Array], lengths: list[int]) -> tuple[Array, ...]:
        arguments, options = subject.backward(operands, lengths)
        return tuple(subject.backend.run(subject.operator, *arguments, **options)[: len(tokens)])

    alone = of_tokens([*(each[9:79] for each in tokens), state[1:2]], [70])
    return same_bits([(tuple(each[9:79] for each in of_tokens(together, [9, 70, 21])), alone)])
