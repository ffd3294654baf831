"""Attention's backward pass, beside cuDNN's, whose bits don't repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import samebits as sb
from samebits.bench.lazy import torch
from samebits.bench.operands import Input, random_operand
from samebits.bench.workloads.base import Group, Peer, Target, Workload
from samebits.reference import values


@dataclass(frozen=True)
class AttentionBackward(Workload):
    """Causal self-attention in BF16."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int

    operator = "attention_backward"
    captured = False  # like the peer, which runs through autograd

    @property
    def name(self) -> str:
        return f"B{self.batch} H{self.heads}/{self.kv_heads} S{self.length} D{self.dim} causal"

    @property
    def most_sets(self) -> int:
        return 4

    @property
    def multiply_adds(self) -> int:
        """Five products over half of a square, as in FlashAttention's figures. Those that we repeat don't count."""
        return 5 * self.batch * self.heads * self.length**2 * self.dim // 2

    @property
    def inputs(self) -> tuple[Input, ...]:
        q, kv = (Input((self.batch, self.length, heads, self.dim)) for heads in (self.heads, self.kv_heads))
        return q, q, kv, kv, q, Input(q.shape[:-1], element="float32")

    def operands(self, generator: torch.Generator) -> list[Any]:
        grad, q, k, v = (random_operand(each, generator) for each in self.inputs[:4])
        return [grad, q, k, v, *sb.attention(q, k, v, causal=True, return_lse=True)]

    def options(self, device: str) -> dict[str, Any]:
        return {"causal": True}

    def call(self, library: Any, *operands: Any, **options: Any) -> Any:
        return super().call(library, *operands, **options)[:3]

    def error(self, out: Any, reference: Any) -> float:
        """That of the worst head. Single rows won't do: the first query's gradient is 0 only in exact arithmetic."""
        errors = (
            (values(x) - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3))
            for x, exact in zip(out, reference, strict=True)
        )
        return float(torch.cat([each.flatten() for each in errors]).max())

    @property
    def peers(self) -> Mapping[str, Peer]:
        return {"cuDNN": Peer(_backward, prepare=_forward, captured=False)}


def _forward(grad: Any, q: Any, k: Any, v: Any, *_: Any, causal: bool) -> Sequence[Any]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        q, k, v = (x.transpose(1, 2) for x in inputs)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2), inputs, grad


def _backward(out: Any, inputs: Sequence[Any], grad: Any) -> Any:
    return torch.autograd.grad(out, inputs, grad, retain_graph=True)


_ROWS = (
    AttentionBackward(16, 32, 8, 1024, 128),
    AttentionBackward(4, 32, 8, 4096, 128),
    AttentionBackward(1, 32, 8, 16384, 128),
    AttentionBackward(4, 64, 8, 4096, 64),
    AttentionBackward(1, 16, 2, 16384, 256),
)

GROUPS = {
    "attention-backward": Group(
        "Attention's backward pass, BF16", _ROWS, floor=Target(0.9, ("cuDNN",)), goal=Target(1.15, ("cuDNN",))
    )
}
