"""The two backward forms of GEMM, dense beside cuBLAS and grouped beside PyTorch. Shapes are the forward product's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload
from samebits.bench.workloads.gemm import Gemm
from samebits.bench.workloads.moe import Grouped


@dataclass(frozen=True)
class Backward(Gemm):
    """The gradient of the input, `grad @ b`, or that of the weight, `grad.T @ a`."""

    of_weight: bool = False

    @property
    def name(self) -> str:
        return f"{'weight' if self.of_weight else 'input'} {super().name}"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return Input((self.m, self.n)), Input((self.m if self.of_weight else self.n, self.k))

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        grad, other = operands
        return library.gemm(grad.mT if self.of_weight else grad, other.mT)

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {"cuBLAS": Peer(lambda grad, other: (grad.T if self.of_weight else grad) @ other)}


@dataclass(frozen=True)
class GroupedBackward(Grouped):
    """The same for each expert's rows."""

    of_weight: bool = False

    @property
    def name(self) -> str:
        return f"{'weight' if self.of_weight else 'input'} E{self.experts} {self.rows}x{self.n}x{self.k}"

    @property
    def inputs(self) -> tuple[Input, ...]:
        other = (self.rows, self.k) if self.of_weight else (self.experts, self.n, self.k)
        return Input((self.rows, self.n)), Input(other)

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        (grad, other), offsets = operands, options["offsets"]
        if self.of_weight:
            return library.grouped_gemm_weight_backward(grad, other, offsets)
        return library.grouped_gemm(grad, other.mT, offsets)

    @property
    def peers(self) -> Mapping[str, Peer]:
        def prepare(grad: Any, other: Any, offsets: Any, **_: Any) -> tuple[Any, ...]:
            return grad.T if self.of_weight else grad, other, offsets[1:].clone()

        return {"PyTorch": Peer(lambda a, b, ends: torch.nn.functional.grouped_mm(a, b, offs=ends), prepare=prepare)}


def _group(title: str, form: Any, shapes: tuple[tuple[int, ...], ...], peer: str) -> Group:
    inputs: tuple[Workload, ...] = tuple(form(*shape) for shape in shapes)
    weights: tuple[Workload, ...] = tuple(form(*shape, of_weight=True) for shape in shapes)
    subsets = {"input gradients": Subset(inputs), "weight gradients": Subset(weights)}
    return Group(title, inputs + weights, Target(0.97, (peer,)), Target(1.05, (peer,)), subsets)


# Tokens, N and K of Llama-3-8B's layers, of a slice of its LM head, and of Qwen3-Next's input to Gated DeltaNet
_DENSE = (
    (8192, 4096, 4096),
    (8192, 1024, 4096),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (2048, 32064, 4096),
    (8192, 12288, 2048),
)
# Experts, rows, N and K of Qwen3-30B-A3B and Qwen3-Next on 8192 tokens, and of DeepSeek-V3
_GROUPED = (
    (128, 65536, 1536, 2048),
    (128, 65536, 2048, 768),
    (512, 81920, 1024, 2048),
    (512, 81920, 2048, 512),
    (32, 32768, 4096, 7168),
)

GROUPS = {
    "gemm-backward": _group("GEMM's backward forms, BF16", Backward, _DENSE, "cuBLAS"),
    "grouped-backward": _group("Grouped GEMM's backward forms, BF16", GroupedBackward, _GROUPED, "PyTorch"),
}
