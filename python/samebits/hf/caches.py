"""Which caches keep the promise, how a recurrent layer uses one, and the proof that a pass has advanced one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache, DynamicLayer
from transformers.cache_utils import CacheLayerMixin, DynamicSlidingWindowLayer, LinearAttentionLayer

from samebits.hf.support import refusal

_PASSES = "samebits_passes"  # counted on the host, for layers whose length is on the device
_TORN = "samebits_torn"


# These return the keys and values that they were given. A subclass may round them or drop some.
_EXACT_LAYERS = frozenset({DynamicLayer, DynamicSlidingWindowLayer})


def check_layers(cache: Any, recurrent: list[int]) -> None:
    """Of a cache for a known family, whose layers at these indices are recurrent."""
    if not hasattr(cache, "layers"):
        raise refusal(f"a cache of type {type(cache).__name__}; use transformers' DynamicCache")
    for index in recurrent:
        if index >= len(cache.layers) or type(cache.layers[index]) is not LinearAttentionLayer:
            raise refusal(f"a cache with no recurrent state for layer {index}; use DynamicCache(config=model.config)")
        if cache.layers[index].record_past:
            raise refusal("a cache that rolls a linear-attention layer back, as assisted generation needs")
    kinds = {type(layer) for index, layer in enumerate(cache.layers) if index not in recurrent}
    for kind in (kinds | {cache.layer_class_to_replicate}) - _EXACT_LAYERS - {None}:
        raise refusal(f"a cache with a {kind.__name__}; use DynamicCache(config=model.config)")


def length(cache: Any) -> int:
    """The columns that it holds. A recurrent layer may count them on the device, where reading would wait."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, CacheLayerMixin):
            return layer.get_seq_length()
    return 0 if cache is None else int(cache.get_seq_length())


def recurrent_states(layer: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The convolution's and the delta rule's, to update in place. A cache holds our V x K state's transpose."""
    setattr(layer, _PASSES, getattr(layer, _PASSES, 0) + 1)
    if (counter := getattr(layer, "cumulative_length_linear", None)) is not None:
        counter.add_(tokens)  # from which transformers may read the whole cache's length
    layer.has_previous_state[0] = True
    state = layer.recurrent_states[0].mT.contiguous()  # a copy only after beam search has reordered the cache
    layer.recurrent_states[0] = state.mT
    return layer.conv_states[0], state


@contextlib.contextmanager
def advancing(cache: Cache | None, layers: int) -> Iterator[None]:
    """Surrounds a pass that must advance this many of the cache's first layers.

    Undoing a pass that fails halfway would take a second copy of the cache, so such a cache is refused from then on.
    """
    if cache is None:
        yield
        return
    before = _progress(cache)
    if vars(cache).get(_TORN) == before:
        raise refusal("a cache that a failed call left half updated; start again with a new one")
    try:
        yield
        after = _progress(cache)
        for index in range(layers):
            if after.get(index) == before.get(index):
                raise refusal(
                    f"a pass in which the cache did not reach layer {index}, as with gradient checkpointing in "
                    "training mode; call model.eval()"
                )
    except BaseException:
        if (after := _progress(cache)) != before:
            vars(cache)[_TORN] = after
        raise


def _progress(cache: Any) -> dict[int, int]:
    """For each layer that has been used, a number that every pass changes."""
    return {
        index: count
        for index, layer in enumerate(getattr(cache, "layers", ()))
        if (count := getattr(layer, _PASSES, 0) or (isinstance(layer, DynamicLayer) and layer.get_seq_length()))
    }
