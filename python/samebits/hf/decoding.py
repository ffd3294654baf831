"""A decode step whose shapes and addresses never change, so that a CUDA graph can hold it."""

from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from samebits.hf.arguments import cache_parameter
from samebits.hf.caches import PreallocatedLayer


class Decoder:
    """Runs prompts that are padded on the left, and then a token at a time. What changes is held on the device.

    Attributes:
        prompt_logits: `[B, vocabulary]`, for the first new token.
        positions: `[B]`: that of the token which `logits` takes next.
    """

    def __init__(self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor, steps: int) -> None:
        self._model, width = model, input_ids.shape[1]
        self._column = torch.tensor([width], device=input_ids.device)
        cache = DynamicCache(config=model.config)
        cache.layers = [
            PreallocatedLayer(width + steps, self._column) if isinstance(layer, DynamicLayer) else layer
            for layer in cache.layers
        ]
        self._options = {
            cache_parameter(model.stock.forward): cache,
            "use_cache": True,
            "logits_to_keep": 1,
            "output_router_logits": False,
            "return_dict": True,
        }
        self.positions = mask.sum(1)
        self._starts = width - self.positions
        self.prompt_logits = self._forward(input_ids, attention_mask=mask)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Those that follow `tokens [B]`."""
        keys = {"kv_starts": self._starts, "kv_lens": self.positions + 1}
        return self._forward(tokens[:, None], position_ids=self.positions[:, None], samebits_keys=keys)

    def advance(self) -> None:
        self._column += 1
        self.positions += 1

    def _forward(self, input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        logits: torch.Tensor = self._model(input_ids, **self._options, **inputs).logits
        return logits[:, 0]
