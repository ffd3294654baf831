"""Attention with its projections, its norms and RoPE."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import samebits as sb
from samebits.nn.batch import Batch
from samebits.nn.gradients import run
from samebits.nn.parts import Body, Linear, Norm, project
from samebits.nn.settings import head_dim_of, rotary_of
from samebits.nn.weights import Weights

_OUTPUT = Linear("o_proj")


@dataclass(frozen=True)
class Attention(Body):
    """The numbers of heads follow from the weights' shapes.

    Attributes:
        group: Query heads for each KV head.
        scale: Multiplies the logits. By default it is `head_dim ** -0.5`.
        window: How many keys a query sees, its own included.
        softcap: That of `sb.attention`.
        sinks: The name of the sinks' tensor.
        norms: Of q and k, before RoPE. Each has weights for one head, or for all heads as one row.
        gated: Each head's query is followed by as many logits, whose sigmoids multiply its result.
        projections: To q, k and v, or one to all three side by side.
    """

    head_dim: int
    group: int
    rotary: sb.Rotary
    _: KW_ONLY
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: str | None = None
    norms: tuple[Norm, ...] = ()
    gated: bool = False
    projections: tuple[Linear, ...] = Linear("q_proj"), Linear("k_proj"), Linear("v_proj")
    output: Linear = _OUTPUT

    @classmethod
    def of(cls, config: Any, *, norm_offset: float | None = None, **fields: Any) -> "Attention":
        """Llama's, with these fields changed. With a `norm_offset`, which is 0 or 1, it has `q_norm` and `k_norm`."""
        if norm_offset is not None:
            fields["norms"] = tuple(Norm(name, config.rms_norm_eps, norm_offset) for name in ("q_norm", "k_norm"))
        rotary = fields.pop("rotary", None) or rotary_of(config)
        group = config.num_attention_heads // config.num_key_value_heads
        return cls(fields.pop("name", "self_attn"), head_dim_of(config), group, rotary, **fields)

    def compute(self, weights: Weights, x: torch.Tensor, batch: Batch, residual: torch.Tensor | None = None) -> Any:
        q, k, v, gate = self._heads(weights, x)
        q, k, rope = self._normalize(weights, q, k)
        if v.requires_grad and not rope:
            v = v.contiguous()  # or the backward pass would keep q and k as they were before the rotation
        sinks = weights.tensor(self.sinks) if self.sinks else None
        options = {"window": batch.window(self.window), "scale": self.scale, "softcap": self.softcap, "sinks": sinks}
        out = batch.attend(q, k, v, {"rotary": self.rotary, **rope}, **options).view(q.shape)
        if gate is not None:
            out = out * run(sb.activation, gate, "sigmoid")
        return self.output.finish(weights, out.flatten(-2), residual)

    def _heads(self, weights: Weights, x: torch.Tensor) -> tuple[Any, ...]:
        """q, k, v and the gate, each `[..., heads, D]`."""
        parts = project(weights, self.projections, x)
        if len(parts) == 1:
            width = parts[0].shape[-1] // (self.group * (1 + self.gated) + 2)
            parts = parts[0].split_with_sizes([parts[0].shape[-1] - 2 * width, width, width], -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        q, gate = q.unflatten(-2, (-1, 2)).unbind(-2) if self.gated else (q, None)
        return q, k, v, gate

    def _normalize(self, weights: Weights, q: torch.Tensor, k: torch.Tensor) -> tuple[Any, Any, dict[str, Any]]:
        """Norms of single heads are left to `sb.rope`, whose options for them come last."""
        if not self.norms:
            return q, k, {}
        q_norm, k_norm = self.norms
        own = weights.child(q_norm.name), weights.child(k_norm.name)
        q_weight, k_weight = (each.tensor("weight") for each in own)
        if q_weight.numel() != self.head_dim:
            return q_norm(weights, q.flatten(-2)).view(q.shape), k_norm(weights, k.flatten(-2)).view(k.shape), {}
        if any(each.observer() for each in own) or (q_norm.eps, q_norm.offset) != (k_norm.eps, k_norm.offset):
            return q_norm(weights, q), k_norm(weights, k), {}
        return q, k, {"q_weight": q_weight, "k_weight": k_weight, "eps": q_norm.eps, "weight_offset": q_norm.offset}
