"""The batch of a transformers call: rows of equal length, with padding on either side, over transformers' cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import samebits as sb
from samebits import nn
from samebits.hf import caches
from samebits.hf.mask import Columns, attention_rows
from samebits.hf.support import refusal
from samebits.nn.batch import Shape, zero_states
from samebits.nn.gradients import run

_HAS_GRADIENT = "samebits_has_gradient"  # marks a cache's layer whose state depends on something that requires one


@dataclass
class Rows(nn.Batch):
    """Its `cache` is transformers' own.

    Attributes:
        past: The columns in the cache before this pass.
        real: Where each row's real tokens begin and end, the cache's columns included. `None` means no padding.
    """

    past: int = 0
    real: Columns | None = None
    _shared: dict[object, Any] = field(default_factory=dict)  # what the first layer computes for all

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rope: dict[str, Any], **options: Any) -> Any:
        q, k = run(sb.rope, q, k, self.positions, **rope)
        if self.cache is not None:
            k, v = (x.transpose(1, 2) for x in self.cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer))
        dropped, left = self.past + q.shape[1] - k.shape[1], options["window"][0]
        if dropped < 0 or dropped > (0 if left is None else max(0, self.past - left)):
            raise refusal(f"a cache that returns {k.shape[1]} keys in layer {self.layer}, after {self.past} tokens")
        if dropped not in self._shared:
            self._shared[dropped] = attention_rows(self.real, self.past, dropped, len(q), q.device)
        return run(sb.attention, q, k, v, **options, **self._shared[dropped])

    def packed(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.real is None else x.flatten(0, 1)

    def states(self, x: torch.Tensor, history: Shape, state: Shape) -> tuple[Any, Any]:
        if self.cache is None:
            return super().states(x, history, state)
        layer = self.cache.layers[self.layer]
        if not layer.is_recurrent_states_initialized[0]:
            recent, start = zero_states(len(x), x, history, state)
            layer.lazy_initialization(conv_states=recent, recurrent_states=start.mT)
        return caches.recurrent_states(layer, x.shape[1])

    def recur(self, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A call that updates its state, the last of `args`, has no gradient. So a first pass may make two calls."""
        *inputs, state = args
        offsets, slots, first_slot = self._sequences()
        if self.cache is not None:
            marks, is_recorded = vars(self.cache.layers[self.layer]), torch.is_grad_enabled()
            if self.past and is_recorded and _HAS_GRADIENT in marks:
                state = state.detach().requires_grad_()  # for the backward pass to refuse
            tensors = filter(torch.is_tensor, (*inputs, *options.values()))
            if self.past or not (is_recorded and any(x.requires_grad for x in tensors)):
                return run(operator, *inputs, state, offsets=offsets, slots=slots, **options)
            with torch.no_grad():
                operator(*args, offsets=offsets, slots=slots, **options)
            state, marks[_HAS_GRADIENT] = torch.zeros_like(state[:1]), True
        return run(operator, *inputs, state, offsets=offsets, slots=first_slot, update_state=False, **options)

    def _sequences(self) -> tuple[Any, Any, Any]:
        """Their offsets, their own slots, and slots by which all share the first.

        Padded rows become one, in which the padding between two requests is a sequence that has no slot.
        """
        if self.real is None:
            return None, None, None if self.past else self.positions.new_zeros(len(self.positions))
        if "sequences" not in self._shared:
            requests = torch.arange(len(self.positions), device=self.positions.device)
            edges = (torch.stack(self.real, 1) - self.past).clamp(min=0) + requests[:, None] * self.positions.shape[1]
            slots = torch.stack((requests, -1 - requests), 1).flatten()[:-1]
            self._shared["sequences"] = edges.flatten(), slots, slots.clamp(max=0)
        return self._shared["sequences"]  # type: ignore[no-any-return]
