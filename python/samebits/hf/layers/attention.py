"""The attention function of any patched model, and the attention layers of the families that we know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.arguments import check_unused, take_cache
from samebits.hf.layers.base import Replacement, run, sigmoid
from samebits.hf.layers.rotary import rotate
from samebits.hf.mask import Mask
from samebits.hf.support import CUSTOM_MASK, refusal

Angles = tuple[torch.Tensor, torch.Tensor]


def attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    samebits_keys: Mapping[str, torch.Tensor] | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`, as transformers' attention functions do.

    `samebits_keys` says which rows of a preallocated cache are in use.
    """
    check_unused(arguments)
    lengths = query.shape[2], key.shape[2]
    if attention_mask is None:  # the model builds no mask, and relies on the convention of PyTorch's SDPA
        if sliding_window is not None:
            raise refusal("the argument 'sliding_window' without the model's mask, which says where the window lies")
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options: dict[str, Any] = {"causal": causal and lengths[0] > 1, "align": "top_left"}
    elif not isinstance(attention_mask, Mask):
        raise refusal(CUSTOM_MASK)
    elif lengths != (attention_mask.q_length, attention_mask.kv_length):
        raise refusal(f"a cache that returns {lengths[1]} keys after announcing {attention_mask.kv_length}")
    else:
        options = attention_mask.options
    sinks = module.sinks if isinstance(module, SinkAttention) else None
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return run(sb.attention, *operands, scale=scaling, sinks=sinks, **options, **samebits_keys or {}), None


class Attention(Replacement):
    reads = frozenset(
        {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "head_dim", "scaling", "layer_idx"}
        | {"attention_dropout", "sliding_window"}  # the window comes with the mask
    )

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: Angles,
        attention_mask: object = None,
        cache: Any = None,
        **arguments: Any,
    ) -> tuple[torch.Tensor, None]:
        cache = take_cache(cache, arguments)
        check_unused({"dropout": self.training and self.attention_dropout})
        q, gate = self.queries(hidden_states)
        k, v = (project(hidden_states).unflatten(-1, (-1, self.head_dim)) for project in (self.k_proj, self.v_proj))
        if "q_norm" in self._modules:
            q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = self.angles(position_embeddings)
        q, k, v = (x.transpose(1, 2) for x in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)

        out, _ = attention(self, q, k, v, attention_mask, self.scaling, samebits_keys=arguments.get("samebits_keys"))
        if gate is not None:
            out = out * sigmoid(gate)
        return self.o_proj(out.flatten(-2)), None

    def queries(self, x: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
        """And the logits of the output's gate."""
        return self.q_proj(x).unflatten(-1, (-1, self.head_dim)), None

    def angles(self, position_embeddings: Angles) -> Angles:
        return position_embeddings


class GatedAttention(Attention):
    def queries(self, x: torch.Tensor) -> Any:
        return self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)


class SinkAttention(Attention):
    """gpt-oss's, whose rotary embedding has each angle once."""

    reads = Attention.reads | {"sinks"}

    def angles(self, position_embeddings: Angles) -> Angles:
        cos, sin = position_embeddings
        return torch.cat((cos, cos), -1), sin
