"""The backward passes of the row operators, `rope` and `embedding`, beside a copy of the bytes that they move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import samebits as sb
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload
from samebits.bench.workloads.copy import COPY, copy_peer


@dataclass(frozen=True)
class _Backward(Workload):
    """In BF16."""

    rows: int
    length: int

    @property
    def x(self) -> Input:
        return Input((self.rows, self.length))

    @property
    def moved_bytes(self) -> int:
        return self.input_bytes + self.x.bytes

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {COPY: copy_peer(self.moved_bytes)}


@dataclass(frozen=True)
class RmsNormBackward(_Backward):
    """With the weight's gradient, and perhaps a "gate" or a "grad_residual"."""

    extra: str | None = None

    @property
    def name(self) -> str:
        return f"rms_norm {self.rows}x{self.length}" + (f", {self.extra}" if self.extra else "")

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (self.x, self.x, Input((self.length,)), *[self.x] * bool(self.extra))

    @property
    def moved_bytes(self) -> int:
        return self.input_bytes + self.x.bytes * (2 if self.extra == "gate" else 1)

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        extra = {self.extra: operands[3]} if self.extra else {}
        return library.rms_norm_backward(*operands[:3], **extra, **options)[: 3 if self.extra == "gate" else 2]


@dataclass(frozen=True)
class SwigluBackward(_Backward):
    interleaved: bool = False

    operator = "activation_backward"

    @property
    def name(self) -> str:
        return f"swiglu {self.rows}x{self.length}" + ", interleaved" * self.interleaved

    @property
    def inputs(self) -> tuple[Input, ...]:
        return Input((self.rows, self.length // 2)), self.x

    def options(self, device: str) -> dict[str, Any]:
        return {"kind": sb.Activation("swiglu", interleaved=self.interleaved)}


@dataclass(frozen=True)
class LogSoftmaxBackward(_Backward):
    picked: bool = True  # one entry of each row

    operator = "log_softmax_backward"

    @property
    def name(self) -> str:
        return f"log_softmax {self.rows}x{self.length}" + ", index" * self.picked

    @property
    def inputs(self) -> tuple[Input, ...]:
        return Input((self.rows,), element="float32") if self.picked else self.x, self.x

    def options(self, device: str) -> dict[str, Any]:
        return {"index": torch.arange(self.rows, device=device) % self.length} if self.picked else {}


@dataclass(frozen=True)
class RopeBackward(_Backward):
    """`rows` tokens of one sequence, with heads of `length`."""

    heads: tuple[int, int]
    rotary_dim: int
    normalized: bool = True

    @property
    def name(self) -> str:
        name = f"rope T{self.rows} H{self.heads[0]}/{self.heads[1]} D{self.length}"
        return name + f", {self.rotary_dim} turn" * (self.rotary_dim < self.length) + ", norm" * self.normalized

    @property
    def inputs(self) -> tuple[Input, ...]:
        grads = tuple(Input((self.rows, heads, self.length)) for heads in self.heads)
        return grads + (*grads, Input((self.length,)), Input((self.length,))) * self.normalized

    @property
    def moved_bytes(self) -> int:
        return self.input_bytes + self.x.bytes * sum(self.heads)

    def options(self, device: str) -> dict[str, Any]:
        return {"positions": torch.arange(self.rows, device=device), "rotary": sb.Rotary(self.rotary_dim)}

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        norms = dict(zip(("q", "k", "q_weight", "k_weight"), operands[2:], strict=False))
        return library.rope_backward(*operands[:2], **norms, **options)[: 4 if self.normalized else 2]


@dataclass(frozen=True)
class EmbeddingBackward(_Backward):
    """The ids follow Zipf's law, as a text's do. The last tokens may all be padding, whose gradient is summed too."""

    vocabulary: int
    padding: int = 0

    operator = "embedding_backward"

    @property
    def name(self) -> str:
        name = f"embedding {self.rows} of {self.vocabulary}x{self.length}"
        return name + f", one id {self.padding} times" * bool(self.padding)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (self.x,)

    @property
    def moved_bytes(self) -> int:
        return self.x.bytes + Input((self.vocabulary, self.length)).bytes

    def options(self, device: str) -> dict[str, Any]:
        ids = (self.vocabulary ** torch.rand(self.rows, generator=torch.Generator().manual_seed(0))).long() - 1
        ids[self.rows - self.padding :] = self.vocabulary - 1
        return {"ids": ids.to(device), "num_embeddings": self.vocabulary}


_KINDS = {
    "RMS norm": (
        RmsNormBackward(8192, 4096),
        RmsNormBackward(8192, 4096, "grad_residual"),
        RmsNormBackward(8192, 2880),
        RmsNormBackward(4096, 8192),
        RmsNormBackward(262144, 128),
        RmsNormBackward(262144, 128, "gate"),
    ),
    "activation": (SwigluBackward(2048, 28672), SwigluBackward(32768, 1536), SwigluBackward(8192, 5760, True)),
    "log-softmax": (
        LogSoftmaxBackward(1024, 151936),
        LogSoftmaxBackward(2048, 49152),
        LogSoftmaxBackward(256, 151936, picked=False),
    ),
    "RoPE": (
        RopeBackward(8192, 128, (32, 8), 128, normalized=False),
        RopeBackward(8192, 128, (32, 4), 128),
        RopeBackward(8192, 256, (16, 2), 64),
    ),
    "embedding": (EmbeddingBackward(8192, 4096, 128256), EmbeddingBackward(8192, 4096, 128256, 5000)),
}

GROUPS = {
    "rows-backward": Group(
        "Backward passes that are bound by memory, BF16",
        tuple(row for rows in _KINDS.values() for row in rows),
        subsets={kind: Subset(rows, Target(0.8, (COPY,)), Target(0.95, (COPY,))) for kind, rows in _KINDS.items()},
        memory_bound=True,
    )
}
