"""One call of a stack of layers. What can be refused is refused before the first layer, so the cache stays as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samebits.hf import arguments, caches, packing, padding
from samebits.hf.mask import real_columns
from samebits.hf.support import CUSTOM_MASK, STATIC_CACHE, refusal

# What `run_stack` reads from the call of a known family's stack.
INPUTS = "input_ids", "inputs_embeds", "attention_mask", "position_ids"


@dataclass(frozen=True)
class Stack:
    """A model that has no other model inside it, such as `LlamaModel`."""

    known: bool  # whether it is of a family that we have read
    causal: bool
    recurrent: tuple[int, ...]  # the indices of its Gated DeltaNet layers
    chunked: bool
    droppers: tuple[tuple[nn.Module, str], ...]  # modules that refuse to run in training mode, and their rates' names


def run_stack(
    model: Any, stack: Stack, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls `forward`, the stock function, on the model."""
    names = arguments.parameters(forward)
    if len(args) > len(names):
        raise TypeError(f"{forward.__qualname__} takes {len(names)} arguments by position, and got {len(args)}")
    given = dict(**dict(zip(names, args, strict=False)), **kwargs)
    # transformers still takes its first name for the cache, where the signature has a later one.
    arguments.check_unused({name: given[name] for name in given if name not in names and name != "past_key_values"})
    arguments.check_unused({"output_attentions": given.get("output_attentions")})
    if any(module.training and getattr(module, rate) for module, rate in stack.droppers):
        raise refusal("dropout; call model.eval()")

    cache = given[name] if (name := arguments.find_cache(given)) else None
    if cache is not None and cache.is_compileable:
        raise refusal(STATIC_CACHE)
    if cache is not None and stack.known:
        caches.check_layers(cache, stack.recurrent)
    if "samebits_keys" not in given:  # which marks a step of `Decoder`, whose positions need no check
        _prepare_tokens(stack, given, cache)
    if stack.recurrent and stack.chunked:
        given["samebits_chunked"] = True

    if cache is None:
        return forward(model, **given)
    with caches.advancing(cache, model.config.num_hidden_layers if stack.known else 0):
        return forward(model, **given)


def _prepare_tokens(stack: Stack, given: dict[str, Any], cache: Any) -> None:
    """Checks the mask and the positions, and adds what steps over padding."""
    ids, embeddings, mask, positions = map(given.get, INPUTS)
    tokens = embeddings if ids is None else ids
    if tokens is None or tokens.ndim < 2:
        return  # for the stock model to refuse, unless it reads something other than tokens
    past, real = caches.length(cache), None
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        if mask.shape[1] < past + tokens.shape[1]:
            return  # for the mask function to refuse
        if tokens.shape[1] > 1:
            packing.check_mask_values(mask)
        real = mask[:, : past + tokens.shape[1]].to(tokens.device, torch.bool)
    elif isinstance(mask, torch.Tensor) or (mask is not None and stack.known):
        raise refusal(CUSTOM_MASK)

    if positions is not None and stack.causal:
        try:
            packing.check_positions(positions, real, past)
        except ValueError:
            if real is not None:
                real_columns(real, real.shape[1])  # a hole upsets positions too, and is then the cause to name
            raise
    if real is not None and stack.known:
        if positions is None:
            given["position_ids"] = padding.positions(real, past)
        if stack.recurrent:
            given["samebits_sequences"] = padding.sequences(real[:, past:])
