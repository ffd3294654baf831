"""Makes padding invisible to positions and to recurrent layers. mask.py does it for attention."""

from typing import Any

import torch
from torch import nn

_ARGUMENTS = "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache"


def step_over_padding(
    decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], gdn: str | None
) -> tuple[tuple[()], dict[str, Any]]:
    """A forward pre-hook of a stack of layers, which hands unknown keywords on to each of them."""
    kwargs = dict(**dict(zip(_ARGUMENTS[: len(args)], args, strict=True)), **kwargs)
    if gdn == "chunked":
        kwargs["samebits_chunked"] = True
    mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
    tokens = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if tokens is None or not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        return (), kwargs
    past = 0 if cache is None else cache.get_seq_length()
    columns = slice(past, past + tokens.shape[1])
    if mask.shape[1] < columns.stop:
        return (), kwargs  # for the mask function to refuse

    mask = mask.to(tokens.device, torch.bool)
    if kwargs.get("position_ids") is None:  # the stock model would count the padding
        kwargs["position_ids"] = (mask.cumsum(1)[:, columns] - 1).clamp(min=0)
    if gdn:
        kwargs["samebits_sequences"] = _sequences(mask[:, columns])
    return (), kwargs


def _sequences(mask: torch.Tensor) -> dict[str, torch.Tensor]:
    """The batch as one packed row, in which the padding between two requests is a sequence that has no slot."""
    requests, seen = torch.arange(len(mask), device=mask.device), mask.cumsum(1)
    begin = requests * mask.shape[1] + (seen == 0).sum(1)
    return {
        "offsets": torch.stack((begin, begin + seen[:, -1]), 1).flatten(),
        "slots": torch.stack((requests, -1 - requests), 1).flatten()[:-1],
    }
