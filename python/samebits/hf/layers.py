"""The linear layer and the attention function of a patched model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.mask import Mask
from samebits.hf.support import check_attention_arguments, refusal


class _NoBackward(torch.autograd.Function):
    """Lets a forward pass run with gradients on. A detached result would make `backward` silently wrong."""

    @staticmethod
    def forward(ctx: Any, operator: Callable[..., torch.Tensor], *tensors: torch.Tensor | None) -> torch.Tensor:
        return operator(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise refusal("gradients: its kernels have no backward pass; call samebits.hf.unpatch(model) to train")


def _run(operator: Callable[..., torch.Tensor], *tensors: torch.Tensor | None) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return operator(*tensors)
    out: torch.Tensor = _NoBackward.apply(operator, *tensors)  # type: ignore[no-untyped-call]
    return out


class SamebitsLinear(nn.Linear):
    """An `nn.Linear` takes this class in place, so its parameters, hooks and tied weights stay as they are."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.in_features)
        out = _run(lambda a, b, bias: sb.gemm(a, b, bias=bias), rows, self.weight, self.bias)
        return out.view(*input.shape[:-1], self.out_features)


def attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`, as transformers' attention functions do."""
    check_attention_arguments(arguments)
    lengths = query.shape[2], key.shape[2]
    if attention_mask is None:  # the model builds no mask, and relies on the convention of PyTorch's SDPA
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options: dict[str, Any] = {"causal": causal and lengths[0] > 1, "align": "top_left"}
    elif not isinstance(attention_mask, Mask):
        raise refusal("a custom 4-D attention mask; pass a [batch, tokens] mask of ones and zeros")
    elif lengths != (attention_mask.q_length, attention_mask.kv_length):
        raise refusal(f"a cache that returns {lengths[1]} keys after announcing {attention_mask.kv_length}")
    else:
        options = attention_mask.options
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return _run(lambda q, k, v: sb.attention(q, k, v, scale=scaling, **options), *operands), None
