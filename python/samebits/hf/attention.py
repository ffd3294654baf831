"""The attention function of a model that keeps its stock layers."""

from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.arguments import check_unused
from samebits.hf.mask import Mask
from samebits.hf.support import CUSTOM_MASK, MEMBER, refusal
from samebits.nn.gradients import run


def attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`, as transformers' attention functions do. `s_aux` are sinks."""
    if MEMBER not in vars(module):
        raise refusal(
            "a model that is not patched but whose config names samebits' attention, as one does that was loaded with "
            "a patched model's attn_implementation or shares its config; call samebits.hf.patch on it too, and give a "
            "trainer a patched ref_model"
        )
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
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return run(sb.attention, *operands, scale=scaling, sinks=s_aux, softcap=softcap or None, **options), None
