"""Rotary position embeddings."""

import math

import samebits as sb
from samebits.reference._arrays import Array, cast, namespace
from samebits.reference._quantize import values
from samebits.reference._rows import rms_norm


def frequencies(rotary: sb.Rotary) -> list[float]:
    """Each pair's radians for one position."""
    plain = [rotary.base ** (-2 * pair / rotary.dim) for pair in range(rotary.dim // 2)]
    shares = (min(max(_stretched_share(rotary, pair, each), 0), 1) for pair, each in enumerate(plain))
    return [each * (1 - share + share / rotary.factor) for each, share in zip(plain, shares, strict=True)]


def _stretched_share(rotary: sb.Rotary, pair: int, frequency: float) -> float:
    most_turns, slow = rotary.original_length / math.tau, rotary.slow_turns
    if rotary.scaling == "llama3":
        fast = rotary.fast_turns or 4
        return (fast - most_turns * frequency) / (fast - slow or math.ulp(1))
    if rotary.scaling != "yarn":
        return 1
    first, last = (
        rotary.dim / 2 * math.log(most_turns / turns, rotary.base) for turns in (rotary.fast_turns or 32, slow)
    )
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.dim - 1)
    return (pair - first) / (last - first or 0.001)


def rope(
    q: Array, k: Array, positions: Array, rotary: sb.Rotary, *, q_weight: Array = None, k_weight: Array = None,
    eps: float = 1e-6, weight_offset: float = 0.0,
) -> tuple[Array, ...]:  # fmt: skip
    xp, half = namespace(q), rotary.dim // 2
    angles = cast(positions, "float64")[..., None, None] * xp.asarray(
        frequencies(rotary), dtype=xp.float64, device=q.device
    )
    magnitude = rotary.attention_factor
    if magnitude is None:
        magnitude = 1 + 0.1 * math.log(rotary.factor) if rotary.scaling == "yarn" else 1
    cos, sin = magnitude * xp.cos(angles), magnitude * xp.sin(angles)

    def turn(x: Array, weight: Array) -> Array:
        x = values(x) if weight is None else rms_norm(x, weight, eps=eps, weight_offset=weight_offset)
        a, b = (
            (x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2])
            if rotary.interleaved
            else (x[..., :half], x[..., half : 2 * half])
        )
        turned = xp.stack((a * cos - b * sin, b * cos + a * sin), -1 if rotary.interleaved else -2)
        return xp.concatenate((turned.reshape(*x.shape[:-1], 2 * half), x[..., 2 * half :]), -1)

    return turn(q, q_weight), turn(k, k_weight)
