"""The Gated DeltaNet layer of Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import samebits as sb
from samebits.nn.batch import Batch
from samebits.nn.parts import Body, Linear, Norm, project
from samebits.nn.settings import gated_activation
from samebits.nn.weights import Weights

_OUTPUT = Linear("out_proj")


@dataclass(frozen=True)
class GatedDeltaNet(Body):
    """Projections, a short convolution, the gated delta rule and a gated norm.

    Attributes:
        key_dim: Of a head, as is `value_dim`.
        group: Value heads for each key head.
        projections: To q, k and v side by side, to the output's gate, to the step size and to the decay. Or else two,
            one to q, k, v and the gate, and one to the step size and the decay.
        by_head: Whether those two are ordered by key head. Otherwise their parts lie side by side.
    """

    key_dim: int
    value_dim: int
    group: int
    norm: Norm
    projections: tuple[Linear, ...]
    output: Linear = _OUTPUT
    by_head: bool = True

    @classmethod
    def of(cls, config: Any, *projections: str) -> "GatedDeltaNet":
        if gated_activation(config.hidden_act) != "swiglu":
            raise ValueError(f"its activation is {config.hidden_act!r}; Gated DeltaNet needs 'silu'")
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        group = config.linear_num_value_heads // config.linear_num_key_heads
        return cls("linear_attn", *dims, group, Norm("norm", config.rms_norm_eps), tuple(map(Linear, projections)))

    def compute(self, weights: Weights, x: torch.Tensor, batch: Batch, residual: torch.Tensor | None = None) -> Any:
        mixed, z, b, a = self._project(weights, batch.packed(x))
        heads, conv = b.shape[-1], weights.child("conv1d").matrix()
        taps: Any = conv.weight
        history, state = batch.states(x, (len(taps), taps.shape[-1]), (heads, self.value_dim, self.key_dim))
        mixed = batch.recur(sb.causal_conv1d, mixed, taps.squeeze(1), history, bias=conv.bias, activation="silu")

        keys = heads // self.group * self.key_dim
        q, k, v = mixed.split_with_sizes([keys, keys, heads * self.value_dim], -1)
        q, k, v = q.unflatten(-1, (-1, self.key_dim)), k.unflatten(-1, (-1, self.key_dim)), v.unflatten(-1, (heads, -1))
        gates = {"a_log": weights.tensor("A_log"), "dt_bias": weights.tensor("dt_bias")}
        rule = sb.gdn_prefill if batch.chunked else sb.gdn_decode
        out = batch.recur(rule, q, k, v, a, b, state, **gates)
        out = self.norm(weights, out.view(z.shape), z)
        return self.output.finish(weights, out.view(*x.shape[:-1], heads * self.value_dim), residual)

    def _project(self, weights: Weights, x: torch.Tensor) -> Sequence[Any]:
        """q, k and v side by side; the output's gate, by head; and the raw step size and decay."""
        if len(self.projections) == 4:
            mixed, z = project(weights, self.projections[:2], x)
            return mixed, z.unflatten(-1, (-1, self.value_dim)), *project(weights, self.projections[2:], x)

        wide, narrow = project(weights, self.projections, x)
        if not self.by_head:
            width = narrow.shape[-1] // 2 * self.value_dim
            mixed, z = wide.split_with_sizes([wide.shape[-1] - width, width], -1)
            return mixed, z.unflatten(-1, (-1, self.value_dim)), *narrow.chunk(2, -1)

        sizes = [self.key_dim] * 2 + [self.group * self.value_dim] * 2
        *parts, z = wide.unflatten(-1, (-1, sum(sizes))).split_with_sizes(sizes, -1)
        b, a = narrow.unflatten(-1, (z.shape[-2], 2, -1)).movedim(-2, 0).flatten(-2)
        return _side_by_side(parts), z.unflatten(-1, (-1, self.value_dim)), b, a


def _side_by_side(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each `[..., heads, D]` is flattened. Copying into slices saves a pass, but autograd would undo each in full."""
    if parts[0].requires_grad:
        return torch.cat([part.flatten(-2) for part in parts], -1)
    widths = [part.shape[-2] * part.shape[-1] for part in parts]
    out = parts[0].new_empty(*parts[0].shape[:-2], sum(widths))
    for place, part in zip(out.split_with_sizes(widths, -1), parts, strict=True):
        place.view_as(part).copy_(part)
    return out
