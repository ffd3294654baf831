"""The trials for a GPU whose kernels have been compiled but never run."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import samebits as sb
from samebits import check, reference, runtime
from samebits.check.backend import Backend
from samebits.check.trial import ELEMENTS, Finding, Trial, each, normal, within_limits

PRODUCTS = "gemm", "grouped_gemm", "merged_gemm", "moe", "attention", "gdn_prefill"  # these use the tensor core
FP8_PRODUCTS = "E4M3", "E5M2", "block FP8", "FP8"  # Hopper multiplies every other element and format in 16 bits

# A pair of formats for each way through Blackwell's GEMM, and its accuracy limit. None is BF16.
PAIRS: dict[str, tuple[str | None, str | None, float]] = {
    "BF16": (None, None, 2e-4),
    "FP8": ("fp8_row", "fp8_tensor", 5e-4),
    "block FP8": ("fp8_1x128", "fp8_128x128", 5e-4),
    "1x128 FP8": ("fp8_1x128", "fp8_1x128", 5e-4),
    "MXFP8": ("mxfp8", "mxfp8", 2e-4),
    "MXFP4": ("mxfp4", "mxfp4", 2e-4),
    "NVFP4": ("nvfp4", "nvfp4", 2e-4),
    "BF16 x block FP8": (None, "fp8_128x128", 2e-4),
    "MXFP8 x MXFP4": ("mxfp8", "mxfp4", 2e-4),
}
# From the simplest on, so that the first miss points at its cause.
TUNINGS = {
    "alone": sb.Tuning(cluster_m=1, cluster_n=1, scheduler="fixed"),
    "in pairs": sb.Tuning(cluster_m=2, cluster_n=1, scheduler="fixed"),
    "with launch control": sb.Tuning(cluster_m=2, cluster_n=1, scheduler="queue"),
    "in mixed clusters": sb.Tuning(cluster_m=4, cluster_n=1, fallback_m=2, fallback_n=1, scheduler="fixed"),
    "with both": sb.Tuning(cluster_m=2, cluster_n=2, fallback_m=2, fallback_n=1, scheduler="queue"),
    "with both, unpaired": sb.Tuning(cluster_m=1, cluster_n=4, fallback_m=1, fallback_n=1, scheduler="queue"),
}
SHAPE = 2900, 2840, 1104  # more tiles than SMs, and a partial one each way


def on_gpu(index: int) -> list[Trial]:
    """For a process of its own. Waits trap where they would hang, and a failed self-test hides no other trial."""
    os.environ.update(SAMEBITS_BOUNDED_WAITS="1", SAMEBITS_SELF_TEST="0")
    from samebits.check.gpu import Gpu

    return trials(Gpu(index), runtime.info().driver.gpus[index])


def trials(backend: Backend, gpu: runtime.GpuInfo) -> list[Trial]:
    arch = runtime.architecture_of(gpu)
    names = runtime.self_test_operators()
    return [
        *(Trial(name, "passes its self-test", "", partial(_self_test, name, gpu.index)) for name in names),
        *([] if arch and arch.portable else _gemm_trials(backend)),
        *(replace(trial, required=_is_promised(trial, gpu)) for trial in check.trials(backend)),
    ]


def _is_promised(trial: Trial, gpu: runtime.GpuInfo) -> bool:
    """Products have an H100's bits only on its tensor core, and under the portable back end only in 16 bits."""
    if not trial.needs_h100 or trial.operator not in PRODUCTS:
        return True
    return (gpu.major, gpu.minor) == (9, 0) and trial.element not in FP8_PRODUCTS


def _self_test(operator: str, index: int) -> Finding:
    """A wrong result is an error here, whose message tells the difference."""
    runtime.self_test(operator, index)
    return Finding(True, "as on the CPU")


def _gemm_trials(backend: Backend) -> Iterator[Trial]:
    for how, tuning in TUNINGS.items():
        yield from each("gemm", {f"accurate {how}": _accurate}, PAIRS, backend, tuning)
    for how in "alone", "in pairs":
        yield from each("gemm", {f"accurate {how}, fused": _fused}, PAIRS, backend, TUNINGS[how])
        transposed = partial(_accurate, backend, TUNINGS[how], "BF16", transposed=True)
        yield Trial("gemm", f"accurate {how}, b transposed", "BF16", transposed)


def _operands(pair: str, n: int) -> Iterator[Any]:
    m, _, k = SHAPE
    for format, x in zip(PAIRS[pair][:2], (normal(m, k, seed=0), normal(n, k, seed=1)), strict=True):
        # Scales that differ from block to block show one that is read from the wrong place.
        x *= np.exp2(np.rint(normal(len(x), -(-k // 16), seed=2))).repeat(16, axis=1)[:, :k]
        yield sb.quantize(x, format) if format else x.astype(ELEMENTS["BF16"])


def _accurate(backend: Backend, tuning: sb.Tuning, pair: str, *, transposed: bool = False) -> Finding:
    a, b = _operands(pair, SHAPE[1])
    gemm = partial(sb.gemm, out_dtype="float32", tuning=tuning)
    out = backend.run(lambda a, b: gemm(a, b.T), a, b.T.copy()) if transposed else backend.run(gemm, a, b)
    return within_limits([("every output", out, reference.gemm(a, b), PAIRS[pair][2])])


def _fused(backend: Backend, tuning: sb.Tuning, pair: str) -> Finding:
    m, n = SHAPE[0], -(-SHAPE[1] // 256) * 256  # each half of `b` has whole blocks of scales
    (a, b), bias, residual = _operands(pair, n), normal(n, seed=3), normal(m, n // 2, seed=4)
    options: dict[str, Any] = {"alpha": 1 / 64, "bias": bias, "activation": "swiglu", "residual": residual}
    out = backend.run(sb.gemm, a, b, out_dtype="float32", tuning=tuning, **options)
    return within_limits([("SwiGLU", out, reference.gemm(a, b, **options), 2 * PAIRS[pair][2])])
