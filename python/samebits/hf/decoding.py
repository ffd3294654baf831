"""A decode step whose shapes and addresses never change, so that a CUDA graph can hold it."""

from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer


class _PreallocatedLayer(DynamicLayer):
    """Keys and values with room for every token. To the mask function it is always full but for the new token."""

    def __init__(self, capacity: int, column: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capacity, self._column = capacity, column
        self._buffers: list[torch.Tensor] = []

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._buffers:
            new = key_states, value_states
            return [buffer.index_copy_(2, self._column, x) for buffer, x in zip(self._buffers, new, strict=True)]
        for prompt in key_states, value_states:
            batch, heads, length, width = prompt.shape
            self._buffers.append(prompt.new_empty(batch, heads, self._capacity, width))
            self._buffers[-1][:, :, :length] = prompt
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._capacity - 1 if self._buffers else 0


class Decoder:
    """Runs prompts that are padded on the left, and then a token at a time. What changes is held on the device.

    Attributes:
        prompt_logits: `[B, vocabulary]`, for the first new token.
        positions: `[B]`: that of the token which `logits` takes next.
    """

    def __init__(self, model: Any, input_ids: torch.Tensor, mask: torch.Tensor, steps: int) -> None:
        self._model, width = model, input_ids.shape[1]
        self._column = torch.tensor([width], device=input_ids.device)
        self._cache = DynamicCache(config=model.config)
        self._cache.layers = [
            _PreallocatedLayer(width + steps, self._column) if isinstance(layer, DynamicLayer) else layer
            for layer in self._cache.layers
        ]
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
        options = {"use_cache": True, "logits_to_keep": 1, "output_router_logits": False, "return_dict": True}
        logits: torch.Tensor = self._model(input_ids, past_key_values=self._cache, **options, **inputs).logits
        return logits[:, 0]
