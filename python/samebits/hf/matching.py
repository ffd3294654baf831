"""Finds out whether a model is the one that its config describes.

`samebits.nn` reads the config, where transformers' modules read their own attributes. So the model is compared with a
twin that is freshly built from the config, without weights.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from samebits import nn, reference
from samebits.hf import conformance, lora
from samebits.hf.replacement import full_name, stock_class
from samebits.hf.weights import FP8_MODULES
from samebits.nn.families import BUILT_IN

LINEARS = "torch.nn.modules.linear.Linear", f"{FP8_MODULES}.FP8Linear"
_SCALARS = bool, int, float, str, type(None)
# These change no result, or else each call looks at them.
_FREE = frozenset({"training", "padding_idx", "attention_dropout", "jitter_noise", "p", "gradient_checkpointing"})
_FREE |= {"vocab_size", "max_seq_len_cached", "original_max_seq_len"}


@dataclass
class Match:
    """How a stack of layers compares with its description.

    Attributes:
        parts: The part that stands for each module that has one.
        native: The modules that are as their twins are.
        strangers: For each of the others, how it differs.
        watched: The attributes that were compared.
    """

    decoder: nn.Decoder
    parts: dict[Module, nn.Part] = field(default_factory=dict)
    native: set[Module] = field(default_factory=set)
    strangers: dict[Module, str] = field(default_factory=dict)
    watched: list[tuple[Module, str]] = field(default_factory=list)


class _Reading:
    """A config that notes which of its fields are read."""

    def __init__(self, config: Any) -> None:
        self._config, self._names = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self._names.add(name)
        return getattr(self._config, name)


def match(stack: Any) -> Match:
    """Raises a `ValueError` with the reason if the model has no description."""
    config, cls = _Reading(stack.config), stock_class(stack)
    decoder = nn.describe(config)
    is_built_in = stack.config.model_type in BUILT_IN
    if is_built_in and not cls.__module__.startswith("transformers."):
        raise ValueError("its class is not transformers' own")
    with torch.device("meta"):
        twin = cls(conformance.plain_config(stack.config))
    conformance.check_settings(twin, config._names)

    layers = len(stack._modules.get("layers") or ())  # a model that has lost its last layers runs the others
    result = Match(dataclasses.replace(decoder, layers=decoder.layers[:layers]))
    _compare(result, stack, twin, is_built_in)
    _bind(result, stack, result.decoder.parts())
    return result


def _compare(result: Match, module: Any, twin: Any, is_built_in: bool) -> None:
    name = stock_class(module).__name__
    if type(twin) is torch.nn.Linear and full_name(module) in (*LINEARS, lora.LAYER):
        return
    if full_name(module) == f"{FP8_MODULES}.FP8Experts" and "down_proj" in twin._parameters:
        twin_names: set[str] = set()
    elif stock_class(module) is type(twin) and (
        full_name(twin).startswith(("torch.", "transformers.")) or not is_built_in
    ):
        twin_names = conformance.names_read(type(twin), "forward") - _FREE | {"rope_type"}  # which a decorator reads
    else:
        result.strangers[module] = name
        return

    if len({layer.branches for layer in result.decoder.layers}) == 1:
        twin_names.discard("layer_idx")  # layers that are all alike may be removed or reordered
    watched = sorted(twin_names & (vars(module).keys() | vars(twin).keys()))
    watched = [key for key in watched if isinstance(getattr(twin, key, None), _SCALARS)]
    result.watched += [(module, key) for key in watched]
    if difference := next(_differences(result.decoder, module, twin, watched), None):
        result.strangers[module] = f"{name} {difference}"
    else:
        result.native.add(module)
    for key, child in module._modules.items():
        if child is not None and key in twin._modules:
            _compare(result, child, twin._modules[key], is_built_in)
        elif child is not None and isinstance(twin, torch.nn.ModuleList):
            result.native.update(child.modules())  # a layer beyond the config's number, which never runs


def _differences(decoder: nn.Decoder, module: Any, twin: Any, watched: list[str]) -> Iterator[str]:
    rotaries = {part.rotary for layer in decoder.layers for part in layer.parts() if isinstance(part, nn.Attention)}
    frequencies = [x for key, x in module._buffers.items() if key.endswith("inv_freq") and "original" not in key]
    for rotary in rotaries if frequencies else ():
        if rotary.scaling not in (None, "linear", "llama3", "yarn"):
            yield f"with {rotary.scaling} RoPE, which depends on the batch's longest sequence"
    for key in watched:
        ours, theirs = getattr(twin, key, None), getattr(module, key, None)
        if not isinstance(theirs, _SCALARS) or theirs != ours:
            yield f"with {key}={theirs!r}, where its config gives {ours!r}"
    for key, child in twin._modules.items():
        if child is not None and module._modules.get(key) is None and not isinstance(twin, torch.nn.ModuleList):
            yield f"without its {key}"
    for rotary in rotaries if frequencies and not frequencies[0].is_meta else ():
        if rotary.dim and not any(_has_frequencies(rotary, each) for each in frequencies):
            yield "with other frequencies than its config gives"
    scale, described = module._buffers.get("embed_scale"), decoder.embedding.scale
    if scale is not None and not scale.is_meta and not _is_close(scale, torch.tensor(described, device="cpu").double()):
        yield f"with embed_scale={float(scale):g}, where its config gives {described:g}"


def _has_frequencies(rotary: Any, held: torch.Tensor) -> bool:
    expected = torch.tensor(reference.frequencies(rotary), dtype=torch.float64, device="cpu")
    return held.shape == expected.shape and _is_close(held, expected)


def _is_close(held: torch.Tensor, expected: torch.Tensor) -> bool:
    """A cast of the model rounds a buffer to 16 bits, and it stays rounded."""
    held = held.cpu().double()
    if any(torch.equal(held, held.to(dtype).double()) for dtype in (torch.bfloat16, torch.float16)):
        return torch.allclose(held, expected, rtol=2**-7, atol=2**-24)
    return torch.allclose(held, expected, rtol=3e-5, atol=0)


def _bind(result: Match, parent: Module, parts: Iterator[nn.Part]) -> None:
    for part in parts:
        if parent not in result.native:
            module = _find(parent, part.name)
        elif (module := _find(parent, part.name)) is None:
            raise ValueError(
                f"its description has a part {part.name!r} in a {stock_class(parent).__name__}, which has none"
            )
        if module is not None and not isinstance(part, nn.Linear):
            result.parts[module] = part
            _bind(result, module, part.parts())


def _find(parent: Module, path: str) -> Module | None:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        return None
