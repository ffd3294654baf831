"""The trials of GEMM, its formats and its groups. Results are taken in FP32, where rounding can't hide a change."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import samebits as sb
from samebits import reference
from samebits.check.backend import Backend, repeats, replay
from samebits.check.trial import ELEMENTS, Array, Finding, Trial, each, encode, normal, same_bits, within_limits

M, N, K = 300, 264, 1104  # several tiles each way, and a partial one
OFFSETS = np.array([0, 0, 3, 3, 133, 134, 200], np.int32)
LIMITS = dict.fromkeys(("E4M3", "E5M2", "block FP8"), 5e-4)  # the other operands reach the tensor core in 16 bits
SCALED = {  # the formats of `a` and `b`
    "block FP8": ("fp8_1x128", "fp8_128x128"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "MXFP4": ("BF16", "mxfp4"),
    "NVFP4": ("nvfp4", "nvfp4"),
}


def trials(backend: Backend) -> Iterator[Trial]:
    plain = {"accurate": accurate, "repeatable": repeatable, "batch-invariant": batch, "split-invariant": split}
    scaled = {"accurate when scaled": accurate, "batch-invariant when scaled": batch, "replayable when fused": fused}
    grouped = {"repeatable": groups_repeatable, "split-invariant": groups_as_dense, "replayable": groups_replayable}
    yield from each("gemm", plain | {"replayable": replayable}, ELEMENTS, backend)
    yield from each("gemm", scaled, SCALED, backend)
    yield from each("grouped_gemm", grouped, ["BF16", *SCALED], backend)
    yield from each("gemm", {"replayable in its gradients": gradients_replayable}, ["BF16"], backend)
    yield from each("grouped_gemm", {"repeatable in its gradients": gradients_repeatable}, ["BF16"], backend)


def _operands(element: str, a: Array, b: Array) -> list[Any]:
    return list(map(encode, (a, b), SCALED.get(element, (element, element))))


def _gemm(backend: Backend, element: str, a: Array, b: Array) -> Any:
    return backend.run(sb.gemm, *_operands(element, a, b), out_dtype="float32")


def accurate(backend: Backend, element: str) -> Finding:
    def case(mean: int) -> tuple[str, Array, Array, float]:
        a, b = (normal(64, 16384, seed=seed) + mean for seed in (0, 1))
        exact = reference.gemm(*_operands(element, a, b))
        return f"K = 16384, mean {mean}", _gemm(backend, element, a, b), exact, LIMITS.get(element, 2e-4)

    return within_limits(map(case, (0, 1)))


def repeatable(backend: Backend, element: str) -> Finding:
    operands = _operands(element, normal(M, K, seed=0), normal(N, K, seed=1))
    return same_bits(repeats(backend, sb.gemm, *operands, out_dtype="float32"))


def batch(backend: Backend, element: str) -> Finding:
    """One row alone, and at the start, middle and end of batches of strangers."""
    row, b = normal(1, K, seed=0), normal(N, K, seed=1)

    def among_strangers(rows: int) -> Any:
        a, places = normal(rows, K, seed=rows), [0, rows // 2, rows - 1]
        a[places] = row
        return _gemm(backend, element, a, b)[places]

    alone = _gemm(backend, element, row, b).repeat(3, axis=0)
    return same_bits((alone, among_strangers(rows)) for rows in (7, 64, 129, 600))


def split(backend: Backend, element: str) -> Finding:
    a, b = normal(M, K, seed=0), normal(N, K, seed=1)
    whole = _gemm(backend, element, a, b)
    parts = np.s_[:17, :], np.s_[131:, :], np.s_[:, 5:38], np.s_[70:199, 100:]
    return same_bits((whole[m, n], _gemm(backend, element, a[m], b[n])) for m, n in parts)


def replayable(backend: Backend, element: str) -> Finding:
    """With rows of zeros, subnormals and a NaN, and through `alpha`, `bias` and the rounding of the output."""
    a, b = normal(M, K, seed=0), normal(N, K, seed=1)
    a[0], a[1], a[2, 3] = 0.0, -0.0, np.nan
    a[3:40] *= np.logspace(-1, -40, 37, dtype=np.float32)[:, None]
    calls = {"out_dtype": "float32"}, {"alpha": 0.37, "bias": normal(N, seed=2)}
    return same_bits(replay(backend, sb.gemm, *_operands(element, a, b), **call) for call in calls)


def fused(backend: Backend, element: str) -> Finding:
    """Replays a bias, SwiGLU, a residual, and quantization for the next product."""
    operands = _operands(element, normal(70, K, seed=0), normal(256, K, seed=1))
    format = getattr(operands[0], "format", "mxfp4")
    options = {"alpha": 0.03, "bias": normal(256, seed=2), "activation": "swiglu", "residual": normal(70, 128, seed=3)}
    options |= {"out_format": format, "quantize_scale": 0.01 if format == "nvfp4" else None}
    return same_bits([replay(backend, sb.gemm, *operands, **options)])


def _routed() -> tuple[Array, Array]:
    return normal(int(OFFSETS[-1]), 400, seed=0), normal(len(OFFSETS) - 1, 256, 400, seed=1)


def groups_repeatable(backend: Backend, element: str) -> Finding:
    return same_bits(repeats(backend, sb.grouped_gemm, *_operands(element, *_routed()), OFFSETS, out_dtype="float32"))


def groups_as_dense(backend: Backend, element: str) -> Finding:
    a, b = _routed()
    out = backend.run(sb.grouped_gemm, *_operands(element, a, b), OFFSETS, out_dtype="float32")
    groups = ((group, slice(*ends)) for group, ends in enumerate(pairwise(OFFSETS)) if ends[0] < ends[1])
    return same_bits((out[rows], _gemm(backend, element, a[rows], b[group])) for group, rows in groups)


def groups_replayable(backend: Backend, element: str) -> Finding:
    return same_bits([replay(backend, sb.grouped_gemm, *_operands(element, *_routed()), OFFSETS, out_dtype="float32")])


def _backward_forms(grad: Any, a: Any, b: Any) -> Any:
    return sb.gemm(grad, b.T, out_dtype="float32"), sb.gemm(grad.T, a.T, out_dtype="float32")


def gradients_replayable(backend: Backend, element: str) -> Finding:
    operands = normal(M, N, seed=0), normal(M, 136, seed=1), normal(N, 136, seed=2)
    return same_bits([replay(backend, _backward_forms, *(encode(x, element) for x in operands))])


def gradients_repeatable(backend: Backend, element: str) -> Finding:
    grad, a = _operands(element, *(normal(int(OFFSETS[-1]), width, seed=width) for width in (136, N)))
    return same_bits(repeats(backend, sb.grouped_gemm_weight_backward, grad, a, OFFSETS, out_dtype="float32"))
