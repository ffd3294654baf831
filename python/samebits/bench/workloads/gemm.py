"""Dense GEMM, beside cuBLAS and DeepGEMM."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import samebits as sb
from samebits import runtime
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload

CUBLAS_BF16 = "cuBLAS BF16"


@dataclass(frozen=True)
class Gemm(Workload):
    """`[m, k] @ [n, k].T` with BF16 output."""

    m: int
    n: int
    k: int
    fp8: bool = False
    blocks: bool = False  # FP8 scales for each 1 x 128 of `a` and 128 x 128 of `b`, in place of one for each tensor

    operator = "gemm"
    most_sets = 512

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def multiply_adds(self) -> int:
        return self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Input, ...]:
        formats = ("fp8_1x128", "fp8_128x128") if self.blocks else ("fp8_tensor", "fp8_tensor")
        sides = zip((self.m, self.n), formats, strict=True)
        return tuple(Input((rows, self.k), format if self.fp8 else None) for rows, format in sides)

    @property
    def peers(self) -> Mapping[str, Peer]:
        """Block-scaled GEMM has none: it is held to DeepGEMM's recorded times."""
        return {} if self.blocks else {"cuBLAS": Peer(cublas_fp8 if self.fp8 else cublas_bf16)}


@dataclass(frozen=True)
class NarrowWeights(Gemm):
    """A BF16 `a` with quantized weights, beside cuBLAS with BF16 ones."""

    weights: str = "mxfp8"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return Input((self.m, self.k)), Input((self.n, self.k), self.weights)

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {CUBLAS_BF16: Peer(cublas_bf16, on=Gemm(self.m, self.n, self.k))}


@dataclass(frozen=True)
class Clustered(Gemm):
    """The planner's choice, beside our own kernel in forced clusters."""

    @property
    def name(self) -> str:
        return f"{'FP8' if self.fp8 else 'BF16'} {super().name}"

    @property
    def kernels(self) -> list[runtime.Kernel]:
        a, b = self.inputs
        listed = functools.partial(
            runtime.gemm_kernels, a.shape, b.shape, a.dtype, a_format=a.format, b_format=b.format
        )
        return [kernel for tuning in (None, *_CLUSTERS.values()) for kernel in listed(tuning=tuning)]

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {name: Peer(functools.partial(sb.gemm, tuning=tuning)) for name, tuning in _CLUSTERS.items()}


def cublas_bf16(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.matmul(a, b.T)


def cublas_fp8(a: sb.Quantized, b: sb.Quantized) -> torch.Tensor:
    return torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, out_dtype=torch.bfloat16, use_fast_accum=False)


# M, N, K: DeepGEMM 2.6.1 in BF16, and in block-scaled FP8
_GEMMS = {
    (8192, 8192, 8192): (None, 762.0),
    (4096, 4096, 4096): (176.0, 100.0),
    (4096, 7168, 2048): (None, 93.8),
    (4096, 12288, 2048): (None, 157.0),
    (4096, 4096, 14336): (None, 329.0),
    (512, 4096, 4096): (24.9, 15.7),
    (128, 12288, 2048): (None, 13.3),
    (16, 12288, 2048): (19.8, 12.1),
    (16, 2048, 4096): (9.3, 7.6),
    (1, 4096, 14336): (40.8, 27.3),
}

_CLUSTERS = {
    "2x2": sb.Tuning(cluster_m=2, cluster_n=2),
    "2x2+2x1 fixed": sb.Tuning(cluster_m=2, cluster_n=2, fallback_m=2, fallback_n=1, scheduler="fixed"),
    "2x2+2x1 queue": sb.Tuning(cluster_m=2, cluster_n=2, fallback_m=2, fallback_n=1, scheduler="queue"),
    "2x1 queue": sb.Tuning(cluster_m=2, cluster_n=1, scheduler="queue"),
}
_CLUSTERED = tuple(
    Clustered(*shape, fp8=fp8, blocks=fp8)
    for fp8 in (False, True)
    for shape in ((8192, 8192, 8192), (4096, 4096, 14336))
)


def _gemm_group(title: str, *, fp8: bool, blocks: bool = False, floor: Target, goal: Target) -> Group:
    rows = {Gemm(*shape, fp8=fp8, blocks=blocks): times[blocks] for shape, times in _GEMMS.items()}
    large = tuple(row for row in rows if row.m >= 512)
    deepgemm: dict[Workload, float] = {row: time for row, time in rows.items() if time}
    recorded = {"DeepGEMM": deepgemm} if blocks or not fp8 else {}
    cpu_rows = () if blocks else (Gemm(256, 1024, 1024, fp8=fp8), Gemm(1, 4096, 4096, fp8=fp8))
    return Group(title, tuple(rows), floor, goal, {"M >= 512": Subset(large)}, recorded, cpu_rows=cpu_rows)


def _weights_group(format: str, short_floor: float, short_goal: float) -> Group:
    rows = [NarrowWeights(*shape, weights=format) for shape in _GEMMS]
    short, tall = tuple(row for row in rows if row.m <= 16), tuple(row for row in rows if row.m >= 4096)
    target = functools.partial(Target, peers=(CUBLAS_BF16,))
    subsets = {
        "M <= 16": Subset(short, target(short_floor), target(short_goal)),
        "M >= 4096": Subset(tall, target(0.75), target(0.9)),
    }
    return Group(f"GEMM, BF16 with {format.upper()} weights", tall + short, subsets=subsets)


GROUPS = {
    "gemm-bf16": _gemm_group(
        "GEMM, BF16", fp8=False, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS", "DeepGEMM"))
    ),
    "gemm-fp8": _gemm_group(
        "GEMM, per-tensor FP8", fp8=True, floor=Target(0.97, ("cuBLAS",)), goal=Target(1.05, ("cuBLAS",))
    ),
    "gemm-fp8-block": _gemm_group(
        "GEMM, block-scaled FP8",
        fp8=True,
        blocks=True,
        floor=Target(0.95, ("DeepGEMM",)),
        goal=Target(1.05, ("DeepGEMM",)),
    ),
    "gemm-mxfp8": _weights_group("mxfp8", 1.4, 1.8),
    "gemm-mxfp4": _weights_group("mxfp4", 2.0, 3.0),
    "gemm-nvfp4": _weights_group("nvfp4", 2.0, 3.0),
    "gemm-clusters": Group(
        "GEMM, the planner's clusters beside forced ones", _CLUSTERED, goal=Target(1.0, tuple(_CLUSTERS))
    ),
}
