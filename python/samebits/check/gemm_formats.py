"""The trials of GEMM's block-scaled formats, its fused epilogue and its groups."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import samebits as sb
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import ELEMENTS, Array, Finding, Operand, Trial, normal, same_bits, within_limits

# The formats of `a` and `b`, where None is BF16.
PAIRS: dict[str, tuple[str | None, str | None]] = {
    "BF16": (None, None),
    "block FP8": ("fp8_1x128", "fp8_128x128"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "MXFP4": (None, "mxfp4"),
    "NVFP4": ("nvfp4", "nvfp4"),
}
N, K = 256, 1104
OFFSETS = np.array([0, 0, 3, 3, 133, 134, 200], np.int32)


def trials(backend: Backend) -> Iterator[Trial]:
    dense = {"accurate when scaled": accurate, "batch-invariant when scaled": batch}
    grouped = {"repeatable": groups_repeatable, "split-invariant": groups_as_dense}
    if not isinstance(backend, Cpu):
        dense["replayable when fused"] = replayable
        grouped["replayable"] = groups_replayable
    for operator, promises, pairs in ("gemm", dense, list(PAIRS)[1:]), ("grouped_gemm", grouped, list(PAIRS)):
        for promise, trial in promises.items():
            for pair in pairs:
                yield Trial(operator, promise, pair, partial(trial, backend, pair))


def _encode(values: Array, pair: str, side: int) -> Operand:
    """NVFP4's global scale is given, so that a slice of the values encodes to a slice of the bits."""
    format = PAIRS[pair][side]
    if format is None:
        return values.astype(ELEMENTS["BF16"])
    return sb.quantize(values, format, scale=0.003 if format == "nvfp4" else None)


def _decode(x: Operand) -> Array:
    return np.asarray(x.dequantize() if isinstance(x, sb.Quantized) else x, np.float64)


def _gemm(backend: Backend, pair: str, a: Array, b: Array) -> Array:
    out: Array = backend.run(sb.gemm, _encode(a, pair, 0), _encode(b, pair, 1), out_dtype="float32")
    return out


def accurate(backend: Backend, pair: str) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        a, b = (normal(64, 16384, seed=seed) + mean for seed in (0, 1))
        reference = _decode(_encode(a, pair, 0)) @ _decode(_encode(b, pair, 1)).T
        return f"K = 16384, mean {mean}", _gemm(backend, pair, a, b), reference, 5e-4 if pair == "block FP8" else 2e-4

    return within_limits(map(case, (0, 1)))


def batch(backend: Backend, pair: str) -> Finding:
    """The last row alone, and at the end of larger batches."""
    a, b = normal(300, K, seed=0), normal(N, K, seed=1)
    alone = _gemm(backend, pair, a[-1:], b)
    return same_bits((alone, _gemm(backend, pair, a[-rows:], b)[-1:]) for rows in (7, 64, 300))


def replayable(backend: Backend, pair: str) -> Finding:
    """Through a bias, SwiGLU, a residual, and quantization for the next product."""
    operands = _encode(normal(70, K, seed=0), pair, 0), _encode(normal(N, K, seed=1), pair, 1)
    format = PAIRS[pair][0] or "mxfp4"
    fused = partial(
        sb.gemm, alpha=0.03, activation="swiglu", out_format=format, quantize_scale=0.01 if format == "nvfp4" else None
    )
    arrays: dict[str, Any] = {"bias": normal(N, seed=2), "residual": normal(70, N // 2, seed=3)}
    here, on_cpu = backend.run(fused, *operands, **arrays), fused(*operands, **arrays)
    return same_bits([(here.data, on_cpu.data), (here.scale, on_cpu.scale)])


def _routed() -> tuple[Array, Array]:
    return normal(OFFSETS[-1], 400, seed=0), normal(len(OFFSETS) - 1, N, 400, seed=1)


def _grouped_operands(pair: str) -> tuple[Operand, Operand, Array]:
    a, b = _routed()
    return _encode(a, pair, 0), _encode(b, pair, 1), OFFSETS


def groups_repeatable(backend: Backend, pair: str) -> Finding:
    operands = _grouped_operands(pair)
    first = backend.run(sb.grouped_gemm, *operands, out_dtype="float32")
    return same_bits((first, other) for other in backend.rerun(sb.grouped_gemm, *operands, out_dtype="float32"))


def groups_as_dense(backend: Backend, pair: str) -> Finding:
    a, b = _routed()
    out = backend.run(sb.grouped_gemm, *_grouped_operands(pair), out_dtype="float32")
    groups = ((group, slice(*ends)) for group, ends in enumerate(pairwise(OFFSETS)) if ends[0] < ends[1])
    return same_bits((out[rows], _gemm(backend, pair, a[rows], b[group])) for group, rows in groups)


def groups_replayable(backend: Backend, pair: str) -> Finding:
    operands, grouped = _grouped_operands(pair), partial(sb.grouped_gemm, out_dtype="float32")
    return same_bits([(backend.run(grouped, *operands), grouped(*operands))])
