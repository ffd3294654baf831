"""Which sequence and position each token has, and where the layers keep what they have seen."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

import samebits as sb
from samebits.nn.gradients import run

Shape = tuple[int, ...]


@dataclass
class Cache:
    """Each layer's keys and values, or its recurrent states. A layer's tensors are allocated when it first asks.

    Attributes:
        pages: A plain cache has one for each sequence.
        page_length: In tokens.
        sequences: How many recurrent states it has room for. By default there is one for each page.
        layers: By a layer's index. Put tensors of your own here, such as an FP8 cache for `sb.rope` to write.
    """

    pages: int
    page_length: int
    sequences: int | None = None
    layers: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def keys_and_values(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, Any]:
        if layer not in self.layers:
            keys, values = (x.new_empty(self.pages, self.page_length, *x.shape[-2:]) for x in (k, v))
            self.layers[layer] = keys, values
        return self.layers[layer]

    def states(self, layer: int, x: torch.Tensor, history: Shape, state: Shape) -> tuple[Any, Any]:
        if layer not in self.layers:
            self.layers[layer] = zero_states(self.sequences or self.pages, x, history, state)
        return self.layers[layer]


def zero_states(sequences: int, x: torch.Tensor, history: Shape, state: Shape) -> tuple[torch.Tensor, torch.Tensor]:
    """The convolution's last inputs, in the type of `x`, and the delta rule's FP32 state."""
    return x.new_zeros(sequences, *history), x.new_zeros(sequences, *state, dtype=torch.float32)


@dataclass
class Batch:
    """The tokens of one pass. Index tensors are int32 or int64, on the model's device.

    Attributes:
        positions: Each token's, in the tokens' shape: `[T]` or `[B, S]`.
        offsets: `[sequences + 1]`: sequence i owns tokens `offsets[i]` up to `offsets[i + 1]`, counted row by row.
            Without it, each of the B rows is a sequence.
        cache: Without one, each sequence starts with this pass.
        slots: With a cache, each token's place in it, in the tokens' shape: its page times the page's length, plus its
            row. -1 marks padding.
        lengths: With a cache, each sequence's tokens, those of this pass included.
        page_table: `[sequences, pages]`. Without it, sequence i has page i.
        state_slots: Each sequence's recurrent state in the cache. Without it, sequence i has state i.
        has_state: Where it is false, a sequence's recurrent state starts from zeros.
        chunked: Runs Gated DeltaNet through `gdn_prefill`, which is faster on prompts and has other bits.
        causal: If false, attention also sees the tokens after a token's own.
    """

    positions: torch.Tensor
    offsets: torch.Tensor | None = None
    _: KW_ONLY
    cache: Any = None
    slots: torch.Tensor | None = None
    lengths: torch.Tensor | None = None
    page_table: torch.Tensor | None = None
    state_slots: torch.Tensor | None = None
    has_state: torch.Tensor | None = None
    chunked: bool = False
    causal: bool = True
    layer: int = field(default=0, init=False)

    def at(self, layer: int) -> "Batch":
        """The batch as that layer sees it."""
        batch = copy.copy(self)
        batch.layer = layer
        return batch

    def packed(self, x: torch.Tensor) -> torch.Tensor:
        """`x`, whose leading axes are the tokens', as the operators take it."""
        return x if self.offsets is None else x.flatten(0, self.positions.ndim - 1)

    def window(self, size: int | None) -> tuple[int | None, int | None]:
        """How many keys a query sees on either side, under a sliding window of this size."""
        if not self.causal:
            return size, size
        return None if size is None else size - 1, 0

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rope: dict[str, Any], **options: Any) -> Any:
        """Rotates, caches and attends. `rope` and `options` are for `sb.rope` and `sb.attention`."""
        q, k, v, positions = map(self.packed, (q, k, v, self.positions))
        if self.cache is None:
            q, k = run(sb.rope, q, k, positions, **rope)
            return run(sb.attention, q, k, v, q_offsets=self.offsets, kv_offsets=self.offsets, **options)
        if self.slots is None or self.lengths is None:
            raise ValueError("the batch has a cache; it needs slots and lengths too")
        keys, values = self.cache.keys_and_values(self.layer, k, v)
        q = run(sb.rope, q, k, positions, v=v, k_cache=keys, v_cache=values, slots=self.packed(self.slots), **rope)
        seen = {"kv_lens": self.lengths, "page_table": self.page_table}
        return run(sb.attention, q, keys, values, q_offsets=self.offsets, **seen, **options)

    def states(self, x: torch.Tensor, history: Shape, state: Shape) -> tuple[Any, Any]:
        """A recurrent layer's. The shapes are those for one sequence. Without a cache, all start from one of zeros."""
        if self.cache is None:
            return zero_states(1, x, history, state)
        return self.cache.states(self.layer, x, history, state)  # type: ignore[no-any-return]

    def recur(self, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Calls a recurrent operator on the batch's sequences. With a cache, it updates their states in place."""
        if self.cache is not None:
            sequences = {"offsets": self.offsets, "slots": self.state_slots, "has_state": self.has_state}
            return run(operator, *args, **sequences, **options)
        slots = self.positions.new_zeros(len(self.positions) if self.offsets is None else len(self.offsets) - 1)
        return run(operator, *args, offsets=self.offsets, slots=slots, update_state=False, **options)
