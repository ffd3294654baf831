"""The trials of a layer of experts. Bits are compared in FP32, where rounding can't hide a changed sum."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import samebits as sb
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import Array, Finding, Operand, Trial, decode, encode, normal, same_bits, within_limits

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 6, 3, 264, 128
LIMITS = {"BF16": 4e-3, "E4M3": 3e-2}


def trials(backend: Backend) -> Iterator[Trial]:
    promises = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch}
    if not isinstance(backend, Cpu):
        promises["replayable"] = replayable
    for promise, trial in promises.items():
        for element in LIMITS:
            yield Trial("moe", promise, element, partial(trial, backend, element))


def _tokens(count: int, seed: int) -> tuple[Array, Array, Array]:
    """Their rows, ids and weights. One id in seven is skipped."""
    ids = np.random.default_rng(seed).integers(-1, EXPERTS, (count, TOP_K))
    return normal(count, HIDDEN, seed=seed), ids, normal(count, TOP_K, seed=seed + 1)


def _operands(element: str, x: Array, ids: Array, weights: Array) -> tuple[Operand, Operand, Operand, Array, Array]:
    """In FP8, with DeepSeek's and Qwen's blocks."""

    def encoded(values: Array, format: str) -> Operand:
        return encode(values, element) if element == "BF16" else sb.quantize(values, format)

    gate_up = normal(EXPERTS, 2 * INTERMEDIATE, HIDDEN, seed=2) / 16
    down = normal(EXPERTS, HIDDEN, INTERMEDIATE, seed=3) / 16
    return encoded(x, "fp8_1x128"), encoded(gate_up, "fp8_128x128"), encoded(down, "fp8_128x128"), ids, weights


def _values(operand: Operand) -> Array:
    return decode(operand.dequantize() if isinstance(operand, sb.Quantized) else operand)


def accurate(backend: Backend, element: str) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        rows, ids, weights = _tokens(32, seed=0)
        operands = _operands(element, rows + mean, ids, weights)
        x, gate_up, down = map(_values, operands[:3])
        gate, up = np.split(x @ gate_up.swapaxes(1, 2), 2, axis=-1)
        results = (gate / (1 + np.exp(-gate)) * up) @ down.swapaxes(1, 2)
        reference = np.einsum("ts,tsh->th", weights * (ids >= 0), results[ids, np.arange(len(x))[:, None]])
        return f"mean {mean}", backend.run(sb.moe, *operands), reference, LIMITS[element]

    return within_limits(map(case, (0, 1)))


def repeatable(backend: Backend, element: str) -> Finding:
    operands = _operands(element, *_tokens(100, seed=0))
    first = backend.run(sb.moe, *operands, out_dtype="float32")
    return same_bits((first, other) for other in backend.rerun(sb.moe, *operands, out_dtype="float32"))


def batch(backend: Backend, element: str) -> Finding:
    """One token alone, and at the start, middle and end of batches of strangers with routings of their own."""
    token = _tokens(1, seed=0)

    def among_strangers(count: int) -> Array:
        arrays, places = _tokens(count, seed=count), [0, count // 2, count - 1]
        for array, own in zip(arrays, token, strict=True):
            array[places] = own
        out: Array = backend.run(sb.moe, *_operands(element, *arrays), out_dtype="float32")
        return out[places]

    alone = backend.run(sb.moe, *_operands(element, *token), out_dtype="float32").repeat(3, axis=0)
    return same_bits((alone, among_strangers(count)) for count in (7, 64, 400))


def replayable(backend: Backend, element: str) -> Finding:
    """With rows of zeros, a NaN, subnormal sums and both biases."""
    x, ids, weights = _tokens(100, seed=0)
    x[0], x[1], x[2, 3] = 0.0, -0.0, np.nan
    weights[3:10] *= 1e-40
    operands = _operands(element, x, ids, weights)
    biases = {"gate_up_bias": normal(EXPERTS, 2 * INTERMEDIATE, seed=4), "down_bias": normal(EXPERTS, HIDDEN, seed=5)}
    calls = {"out_dtype": "float32"}, biases
    return same_bits((backend.run(sb.moe, *operands, **call), sb.moe(*operands, **call)) for call in calls)
