"""A whole model from a config and a state dict."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from samebits.nn.batch import Batch
from samebits.nn.families import describe
from samebits.nn.weights import Tensors


class Model:
    """It copies no weight, and has the bits of the same model under `samebits.hf.patch`.

    Args:
        config: The transformers config of a causal language model.
        state: That model's `state_dict`. Every entry must be used.
    """

    def __init__(self, config: Any, state: Mapping[str, Any]) -> None:
        self.decoder = describe(config)
        self._state = _Tracked(state)
        self._weights = Tensors(self._state)

    def hidden_states(self, ids: torch.Tensor, batch: Batch) -> torch.Tensor:
        """`[..., hidden]`, for `ids` in the shape of the batch's positions."""
        if ids.shape != batch.positions.shape:
            raise ValueError(
                f"ids has shape {list(ids.shape)}; it must be that of positions, {list(batch.positions.shape)}"
            )
        weights = self._weights.child("model")
        hidden: torch.Tensor = self.decoder.hidden_states(weights, self.decoder.embedding(weights, ids), batch)
        if unused := sorted(name for name in self._state.unused if not name.startswith(f"{self.decoder.head.name}.")):
            raise ValueError(f"the weights have {unused[0]}, which the model does not use")
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """`[..., vocabulary]`, for any rows of the hidden states."""
        logits: torch.Tensor = self.decoder.logits(self._weights, hidden)
        return logits


class _Tracked(Mapping[str, Any]):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries, self.unused = entries, set(entries)

    def __getitem__(self, name: str) -> Any:
        self.unused.discard(name)
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
