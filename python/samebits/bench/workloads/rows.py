"""The row operators and `rope` beside a copy of the bytes that they move, and top-k and sampling beside PyTorch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import samebits as sb
from samebits import reference
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload
from samebits.bench.workloads.copy import COPY, copy_peer
from samebits.bench.workloads.rows_backward import GROUPS as BACKWARD_GROUPS

TORCH = "PyTorch"
TOP_P = 0.9
_TYPE_NAMES = {"bfloat16": "BF16", "float32": "FP32"}


@dataclass(frozen=True)
class _Rows(Workload):
    rows: int
    length: int
    element: str = "bfloat16"

    @property
    def x(self) -> Input:
        return Input((self.rows, self.length), element=self.element)

    @property
    def size(self) -> str:
        return f"{self.rows}x{self.length} {_TYPE_NAMES[self.element]}"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (self.x,)

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {COPY: copy_peer(self.moved_bytes)}


@dataclass(frozen=True)
class RmsNorm(_Rows):
    """With a weight, and perhaps a "gate" or a "residual"."""

    extra: str | None = None

    @property
    def name(self) -> str:
        return f"rms_norm {self.size}" + (f", {self.extra}" if self.extra else "")

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (self.x, Input((self.length,), element=self.element), *[self.x] * bool(self.extra))

    @property
    def moved_bytes(self) -> int:
        return self.input_bytes + self.x.bytes * (2 if self.extra == "residual" else 1)

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        return library.rms_norm(*operands[:2], **({self.extra: operands[2]} if self.extra else {}), **options)


@dataclass(frozen=True)
class Swiglu(_Rows):
    @property
    def name(self) -> str:
        return f"swiglu {self.size}"

    @property
    def moved_bytes(self) -> int:
        return self.x.bytes * 3 // 2

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        return library.activation(operands[0], "swiglu", **options)


@dataclass(frozen=True)
class Softmax(_Rows):
    operator: str = "log_softmax"
    picked: bool = False  # one entry of each row

    @property
    def name(self) -> str:
        return f"{self.operator} {self.size}" + ", index" * self.picked

    @property
    def moved_bytes(self) -> int:
        return self.x.bytes * (1 if self.picked else 2)

    def options(self, device: str) -> dict[str, Any]:
        return {"index": torch.arange(self.rows, device=device) % self.length} if self.picked else {}

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """A picked entry is a row of its own, so that the worst one counts."""
        return super().reference(operands, options).reshape(self.rows, -1)


@dataclass(frozen=True)
class Rope(Workload):
    """Of one sequence. With `normalized` each head goes through a norm first."""

    tokens: int
    heads: tuple[int, int]
    dim: int
    rotary_dim: int
    normalized: bool = False

    operator = "rope"

    @property
    def name(self) -> str:
        name = f"rope T{self.tokens} H{self.heads[0]}/{self.heads[1]} D{self.dim}"
        return name + f", {self.rotary_dim} turn" * (self.rotary_dim < self.dim) + ", norm" * self.normalized

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(Input((self.tokens, heads, self.dim)) for heads in self.heads)

    @property
    def moved_bytes(self) -> int:
        return 2 * self.input_bytes

    def options(self, device: str) -> dict[str, Any]:
        weight = torch.linspace(0.5, 1.5, self.dim, device=device) if self.normalized else None
        positions = torch.arange(self.tokens, device=device)
        return {"positions": positions, "rotary": sb.Rotary(self.rotary_dim), "q_weight": weight, "k_weight": weight}

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {COPY: copy_peer(self.moved_bytes)}


@dataclass(frozen=True)
class TopK(_Rows):
    k: int = 8

    @property
    def name(self) -> str:
        return f"top {self.k} of {self.size}"

    def run(self, *operands: Any, **options: Any) -> Any:
        return sb.top_k(operands[0], self.k, **options)

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return operands[0], reference.top_k(operands[0], self.k)[0].to(operands[0].dtype)

    def error(self, out: Any, reference: Any) -> float:
        """PyTorch may take any of equal values, so an index need only point at the right one."""
        x, largest = reference
        return 0.0 if torch.equal(out[0], largest) and torch.equal(x.gather(1, out[1]), largest) else math.inf

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {TORCH: Peer(lambda x: tuple(x.topk(self.k)))}


@dataclass(frozen=True)
class Sample(_Rows):
    """With top-p, and perhaps top-k before it."""

    top_k: int | None = None

    @property
    def name(self) -> str:
        return self.size + (f", top-k {self.top_k}" if self.top_k else "")

    def options(self, device: str) -> dict[str, Any]:
        return {"seeds": torch.arange(self.rows, device=device)}

    def run(self, *operands: Any, **options: Any) -> Any:
        return sb.sample(operands[0], positions=0, top_k=self.top_k, top_p=TOP_P, **options)

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Which tokens may be drawn. It leaves a little room for a peer's FP32 sums, and for its choice among ties."""
        x, kept = operands[0], reference.distribution(operands[0], top_k=self.top_k, top_p=TOP_P + 1e-4) > 0
        return x >= x.where(kept, math.inf).amin(-1, keepdim=True)

    def error(self, out: Any, reference: Any) -> float:
        return 0.0 if reference.gather(1, out[:, None]).all() else math.inf

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {TORCH: Peer(self._sort_cumsum_multinomial)}

    def _sort_cumsum_multinomial(self, logits: torch.Tensor) -> torch.Tensor:
        """With top-k, only those are sorted."""
        ranked, order = logits.topk(self.top_k) if self.top_k else logits.sort(descending=True)
        probabilities = ranked.softmax(-1, dtype=torch.float32)
        probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= TOP_P, 0)
        return order.gather(1, torch.multinomial(probabilities, 1))[:, 0]


_VOCABULARY = 151936
_NORMS = (
    RmsNorm(8192, 4096),
    RmsNorm(8192, 2880),
    RmsNorm(4096, 8192, "float32"),
    RmsNorm(8192, 4096, extra="residual"),
    RmsNorm(262144, 128),
    RmsNorm(262144, 128, extra="gate"),
)
_LOG_SOFTMAXES = (
    Softmax(256, _VOCABULARY),
    Softmax(256, _VOCABULARY, "float32"),
    Softmax(2048, 32000),
    Softmax(1024, _VOCABULARY, picked=True),
)
_OTHERS = (
    Swiglu(2048, 28672),
    Swiglu(32768, 1536),
    Softmax(1048576, 32, operator="softmax"),
    Softmax(65536, 512, "float32", "softmax"),
    Softmax(1024, 50257),
    RmsNorm(32, 4096),
    Softmax(1, _VOCABULARY),
)
_ROPES = (
    Rope(8192, (32, 8), 128, 128),
    Rope(8192, (32, 4), 128, 128, normalized=True),
    Rope(8192, (16, 2), 256, 64, normalized=True),
    Rope(8192, (64, 8), 64, 64),
    Rope(32, (32, 8), 128, 128),
)
_TOP_KS = (
    TopK(1048576, 32, k=4),
    TopK(262144, 128, "float32", 8),
    TopK(65536, 512, "float32", 10),
    TopK(32, 512, "float32", 10),
    TopK(64, _VOCABULARY, k=50),
    TopK(1, _VOCABULARY, k=50),
)
_TOP_PS = Sample(64, _VOCABULARY), Sample(64, _VOCABULARY, "float32")
_NEAR_A_COPY = Target(0.8, (COPY,)), Target(0.95, (COPY,))

GROUPS = {
    "rows": Group(
        "Row operators",
        _NORMS + _LOG_SOFTMAXES + _OTHERS,
        subsets={"RMS norm": Subset(_NORMS, *_NEAR_A_COPY), "log-softmax": Subset(_LOG_SOFTMAXES, *_NEAR_A_COPY)},
        memory_bound=True,
    ),
    "rope": Group("RoPE", _ROPES, *_NEAR_A_COPY, memory_bound=True),
    **BACKWARD_GROUPS,
    "top-k": Group("Top-k", _TOP_KS, goal=Target(1.0, (TORCH,)), memory_bound=True),
    "sample": Group(
        f"Sampling with top-p {TOP_P}",
        (*_TOP_PS, Sample(1, _VOCABULARY), Sample(64, _VOCABULARY, top_k=50)),
        subsets={"64 rows, top-p alone": Subset(_TOP_PS, Target(3.0, (TORCH,)))},
        memory_bound=True,
    ),
}
