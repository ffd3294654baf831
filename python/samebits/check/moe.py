"""The trials of a layer of experts. Bits are compared in FP32, where rounding can't hide a changed sum."""

from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.trial import Array, Finding, Trial, each, encode, normal, same_bits, within_limits

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 6, 3, 264, 128
LIMITS = {"BF16": 4e-3, "E4M3": 3e-2}


def trials(backend: Backend) -> list[Trial]:
    promises = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch, "replayable": replayable}
    backward = {"replayable in its gradients": gradients_replayable}
    return each("moe", promises, LIMITS, backend) + each("moe", backward, ["BF16"], backend)


def _tokens(count: int, seed: int) -> tuple[Array, Array, Array]:
    """Their rows, ids and weights. One id in seven is skipped."""
    ids = np.random.default_rng(seed).integers(-1, EXPERTS, (count, TOP_K))
    return normal(count, HIDDEN, seed=seed), ids, normal(count, TOP_K, seed=seed + 1)


def _operands(element: str, x: Array, ids: Array, weights: Array) -> list[Any]:
    """In FP8, with DeepSeek's and Qwen's blocks."""
    kinds = ["BF16"] * 3 if element == "BF16" else ["fp8_1x128", "fp8_128x128", "fp8_128x128"]
    gate_up = normal(EXPERTS, 2 * INTERMEDIATE, HIDDEN, seed=2) / 16
    down = normal(EXPERTS, HIDDEN, INTERMEDIATE, seed=3) / 16
    return [*map(encode, (x, gate_up, down), kinds), ids, weights]


def accurate(backend: Backend, element: str) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        rows, ids, weights = _tokens(32, seed=0)
        operands = _operands(element, rows + mean, ids, weights)
        return f"mean {mean}", backend.run(sb.moe, *operands), reference.moe(*operands), LIMITS[element]

    return within_limits(map(case, (0, 1)))


def repeatable(backend: Backend, element: str) -> Finding:
    return same_bits(repeats(backend, sb.moe, *_operands(element, *_tokens(100, seed=0)), out_dtype="float32"))


def batch(backend: Backend, element: str) -> Finding:
    """One token alone, and at the start, middle and end of batches of strangers with routings of their own."""
    token = _tokens(1, seed=0)

    def among_strangers(count: int) -> Any:
        arrays, places = _tokens(count, seed=count), [0, count // 2, count - 1]
        for array, own in zip(arrays, token, strict=True):
            array[places] = own
        return backend.run(sb.moe, *_operands(element, *arrays), out_dtype="float32")[places]

    alone = backend.run(sb.moe, *_operands(element, *token), out_dtype="float32").repeat(3, axis=0)
    return same_bits((alone, among_strangers(count)) for count in (7, 64, 400))


def replayable(backend: Backend, element: str) -> Finding:
    """With rows of zeros, a NaN, subnormal sums and both biases."""
    x, ids, weights = _tokens(100, seed=0)
    x[0], x[1], x[2, 3] = 0.0, -0.0, np.nan
    weights[3:10] *= 1e-40
    operands = _operands(element, x, ids, weights)
    biases = {"gate_up_bias": normal(EXPERTS, 2 * INTERMEDIATE, seed=4), "down_bias": normal(EXPERTS, HIDDEN, seed=5)}
    return same_bits(replay(backend, sb.moe, *operands, **call) for call in ({"out_dtype": "float32"}, biases))


def _both_passes(grad: Any, logits: Any, x: Any, gate_up: Any, down: Any) -> Any:
    """The gradients of a layer and of its router's logits."""
    weights, ids = sb.route(logits, TOP_K)
    _, kept = sb.moe_forward(x, gate_up, down, ids, weights)
    gradients = sb.moe_backward(grad, kept, gate_up, down, ids, weights, x=x, needs_biases=True)
    return *gradients, sb.route_backward(gradients[1], logits, ids)


def gradients_replayable(backend: Backend, element: str) -> Finding:
    grad, logits = encode(normal(50, HIDDEN, seed=6), element), normal(50, EXPERTS, seed=7)
    return same_bits([replay(backend, _both_passes, grad, logits, *_operands(element, *_tokens(50, seed=0))[:3])])
