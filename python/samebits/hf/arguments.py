"""Accounts for every argument that transformers hands us: it is used, known to be harmless, or refused by name."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from transformers import Cache

from samebits.hf.packing import SIGNS
from samebits.hf.support import OUTPUT_ATTENTIONS, refusal

# Models hand these down to every layer, and none of them changes a layer's result. Those that do change the model's,
# such as `position_ids` and `is_causal`, have acted before, through the rotary embedding and the mask.
BYSTANDERS = frozenset(
    {
        "cache_position",
        "deterministic",
        "is_causal",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "tie_last_hidden_states",
        "token_type_ids",
        "use_cache",
        # These go to the loss.
        "ignore_index",
        # Ours, which the layers that keep their stock pass hand on.
        "samebits_batch",
    }
)
_OFF_WHEN_ZERO = {
    "dropout": "attention dropout; call model.eval()",
    "output_attentions": OUTPUT_ATTENTIONS,
}
PACKED = "packed sequences in a model that is not wholly patched; give each sequence a row of its own, and pad them"
# With these in its config, a language model's stock pass leaves the logits as they are.
NEUTRAL_HEAD = {"final_logit_softcapping": None, "logits_scaling": 1}


def check_unused(arguments: Mapping[str, Any], harmless: Collection[str] = BYSTANDERS) -> None:
    """Refuses an argument that is given, since `None` stands for one that isn't, and that might have mattered."""
    for name, value in arguments.items():
        if name in harmless or value is None:
            continue
        if name in SIGNS:
            raise refusal(PACKED)
        if name not in _OFF_WHEN_ZERO:
            raise refusal(
                f"the argument {name!r}, which it would have to ignore; leave it out, or if transformers added it, "
                "upgrade samebits"
            )
        if value:
            raise refusal(_OFF_WHEN_ZERO[name])


def find_cache(arguments: Mapping[str, Any]) -> str | None:
    for name, value in arguments.items():
        if isinstance(value, Cache):
            return name
    return None


@functools.cache
def parameters(forward: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that a module's `forward` names, in order and without `self`."""
    _, *rest = inspect.signature(forward).parameters.values()
    return {each.name: each for each in rest if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = parameters(forward)
    if len(args) > len(names):
        raise TypeError(f"{forward.__qualname__} takes {len(names)} arguments by position, and got {len(args)}")
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


@functools.cache
def cache_parameter(forward: Callable[..., Any]) -> str:
    """The name under which a model's `forward` takes its cache."""
    for name, parameter in parameters(forward).items():
        if "Cache" in str(parameter.annotation):
            return name
    raise refusal(f"{forward.__qualname__}, none of whose arguments is declared as a Cache; upgrade samebits")
