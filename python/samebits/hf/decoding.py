"""A decode step whose shapes and addresses never change, so that a CUDA graph can hold it."""

from typing import Any

import torch

from samebits import nn
from samebits.hf.patching import is_chunked
from samebits.hf.sharding import Opaque, groups_of
from samebits.hf.wrappers import unwrapped


class Decoder:
    """Runs the prompts packed, and then a token at a time, on a plain cache. What changes is held on the device.

    Attributes:
        prompt_logits: `[B, vocabulary]`, for the first new token.
        positions: `[B]`: that of the token which `logits` takes next.
        groups: Under FSDP, those of the ranks that must take the same number of steps.
    """

    def __init__(self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor, steps: int) -> None:
        self._model, mask = model, mask.bool()
        self.groups = groups_of(model)
        lengths = mask.sum(1)
        cache = nn.Cache(len(mask), int(lengths.max()) + steps)
        first_slots = torch.arange(len(mask), device=mask.device) * cache.page_length
        columns, offsets = mask.cumsum(1) - 1, torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        ids, positions, slots = (x[mask][None] for x in (input_ids, columns, columns + first_slots[:, None]))
        prompts = nn.Batch(
            positions, offsets, cache=cache, slots=slots, lengths=lengths, chunked=is_chunked(unwrapped(model))
        )
        self.prompt_logits = self._forward(ids, prompts, offsets[1:] - 1)[0]

        self._counters = torch.stack((lengths, first_slots + lengths, lengths + 1))
        self.positions, slots, lengths = self._counters
        self._step = nn.Batch(self.positions[:, None], cache=cache, slots=slots[:, None], lengths=lengths)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Those that follow `tokens [B]`."""
        return self._forward(tokens[:, None], self._step, 1)[:, 0]

    def advance(self) -> None:
        self._counters += 1

    def _forward(self, ids: torch.Tensor, batch: nn.Batch, kept: int | torch.Tensor) -> torch.Tensor:
        options = {"output_router_logits": False, "return_dict": True}
        logits: torch.Tensor = self._model(ids, samebits_batch=Opaque(batch), logits_to_keep=kept, **options).logits
        return logits
