"""What sampling and scoring share: the checks of their arguments, and the model's mode."""

import contextlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.packing import check_mask_values
from samebits.hf.patching import check_wholly_patched
from samebits.hf.support import refusal

Real = float | Sequence[float] | torch.Tensor
Integer = int | Sequence[int] | torch.Tensor


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, dropout draws, and gradient checkpointing may keep the cache from the layers."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def checked_inputs(model: Any, input_ids: Any, attention_mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, with 0 for padding, and a boolean mask, on the model's device."""
    check_wholly_patched(model)
    if model.get_output_embeddings() is None:
        raise refusal(f"sampling or scoring with {type(model).__name__}, which has no language-model head")
    if getattr(model.config, "is_causal", None) is False:
        raise refusal("sampling or scoring with is_causal=False in the config, where a token sees those after it")
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        kind = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids is of type {kind}; it must be a tensor of int32 or int64")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], and not empty")
    mask = torch.ones_like(input_ids) if attention_mask is None else torch.as_tensor(attention_mask)
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it must be {list(input_ids.shape)}")

    check_mask_values(mask)
    mask = mask.to(model.device, torch.bool)
    input_ids, vocabulary = input_ids.to(model.device, torch.int64) * mask, model.get_input_embeddings().num_embeddings
    if len(outside := input_ids[(input_ids < 0) | (input_ids >= vocabulary)]):
        raise ValueError(f"input_ids holds {int(outside[0])}; a token must be from 0 to {vocabulary - 1}")
    return input_ids, mask


def sampling_options(mask: torch.Tensor, **given: Any) -> dict[str, Any]:
    """Numbers, or tensors of `[B]`. Every value goes through `sb.sample`'s checks before the model runs."""
    options = {}
    for name, value in given.items():
        values: Any = value.tolist() if hasattr(value, "tolist") else value
        many = isinstance(values, Sequence)
        if many and len(values) != len(mask):
            raise ValueError(f"{name} has {len(values)} values; it must have one for each of {len(mask)} requests")
        values = [as_int64(name, each) for each in values] if many else as_int64(name, values)
        for each in values if many else [values]:
            sb.sample(torch.zeros(1, device="cpu"), **{"seeds": 0, "positions": 0, name: each})
        dtype = torch.int64 if name in ("seeds", "top_k") else torch.float32
        options[name] = torch.tensor(values, dtype=dtype, device=mask.device) if many else values
    return options


def as_int64(name: str, value: Any) -> Any:
    """A seed is taken as its 64 bits, and a `top_k` of -1 keeps all, as 0 does."""
    if name == "seeds" and isinstance(value, Integral) and 2**63 <= int(value) < 2**64:
        return int(value) - 2**64
    return 0 if name == "top_k" and isinstance(value, Integral) and int(value) == -1 else value
