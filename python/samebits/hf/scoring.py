"""The log-probabilities of given tokens, with the bits that sampling gave them."""

from typing import Any

import torch
from torch import nn

from samebits.hf import sharding
from samebits.hf.head import Request
from samebits.hf.inputs import Real, checked_inputs, evaluating, sampling_options
from samebits.hf.packing import restarts
from samebits.hf.support import refusal
from samebits.hf.wrappers import for_inference, unwrapped


@torch.no_grad()
def score(
    model: nn.Module,
    input_ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    temperature: Real = 1.0,
    scored: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's log-probability given those before it, with the bits that `generate` gave it.

    The result is `[B, S]` in FP32, and 0 for padding and for a sequence's first token. `position_ids` that restart pack
    several sequences into a row. `scored` is that of `logprobs`, and the other arguments are those of `generate`.
    """
    with evaluating(unwrapped(model)):
        options: dict[str, Any] = {"attention_mask": attention_mask, "position_ids": position_ids, "scored": scored}
        scores: torch.Tensor = logprobs(for_inference(model), input_ids, temperature=temperature, **options)
    return scores


def logprobs(
    model: nn.Module,
    input_ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    temperature: Real = 1.0,
    scored: torch.Tensor | None = None,
    return_entropy: bool = False,
    return_aux_loss: bool = False,
) -> Any:
    """`score`, with gradients. The model keeps its mode, and may be in DDP's wrapper. See docs/training.md.

    Args:
        scored: `[B, S]`. Where it is false, as for a prompt, the result is 0 and the head does no work.
        return_entropy: Also returns `[B, S]`: the entropy of the distribution that each token is scored by.
        return_aux_loss: Also returns, last, the auxiliary loss that balances a mixture of experts.
    """
    inner = unwrapped(model)
    input_ids, mask = checked_inputs(inner, input_ids, attention_mask)
    if getattr(temperature, "requires_grad", False) and torch.is_grad_enabled():
        raise refusal("a temperature that requires grad; detach it")
    temperature = sampling_options(mask, temperature=temperature)["temperature"]
    wanted = torch.nn.functional.pad(mask[:, :-1] & mask[:, 1:], (1, 0))
    if position_ids is not None:
        wanted &= ~restarts(position_ids.to(mask.device), mask, 0)
    if scored is not None:
        if scored.shape != mask.shape:
            raise ValueError(f"scored has shape {list(scored.shape)}; it must be {list(mask.shape)}")
        wanted &= scored.to(mask.device, torch.bool)
    places = wanted.flatten().nonzero()[:, 0]
    if isinstance(temperature, torch.Tensor):
        temperature = temperature[places // mask.shape[1]]

    request = Request(places - 1, input_ids.flatten()[places], temperature, return_entropy, return_aux_loss)
    inputs = {"attention_mask": None if attention_mask is None else mask, "position_ids": position_ids}
    returned = model(input_ids=input_ids, **inputs, samebits_request=request)
    results = [
        x.new_zeros(mask.numel()).index_copy(0, places, x).view(mask.shape) if x.ndim else x
        for x in map(sharding.uncast, returned, request.results)
    ]
    return tuple(results) if len(results) > 1 else results[0]
