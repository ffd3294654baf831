"""What a patched model can't compute faithfully, and so refuses."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from samebits.nn.schemes import Quantization, method_of

IMPLEMENTATION = "samebits"  # our name in transformers' attention and mask interfaces
MEMBER = "_samebits_member"  # an attribute of each module in a patched model
MAX_HEAD_DIM = 256

STATIC_CACHE = "a static cache; use the default dynamic one"
CUSTOM_MASK = "a custom or 4-D attention mask; pass a [batch, tokens] mask of ones and zeros"
OUTPUT_ATTENTIONS = "output_attentions: attention weights are never stored"


class PartialPatchWarning(UserWarning):
    """Some of a patched model's modules stay on PyTorch, so its results as a whole may depend on the batch."""


def refusal(what: str) -> ValueError:
    return ValueError(f"samebits.hf does not support {what}")


def attention_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The innermost modules whose class is named like an attention layer."""

    def is_attention(module: nn.Module) -> bool:
        return type(module).__name__.endswith("Attention")

    for name, module in model.named_modules():
        if is_attention(module) and sum(map(is_attention, module.modules())) == 1:
            yield name, module


def head_dim(layer: Any) -> int:
    for name in ("qk_head_dim", "head_dim", "attention_head_size"):
        if hasattr(layer, name):
            return int(getattr(layer, name))
    return int(layer.config.hidden_size // layer.config.num_attention_heads)


def check_model(model: PreTrainedModel, is_root: bool) -> None:
    """One that is a part of another may lack attention."""
    check_quantization(model.config)
    if model.config.output_attentions:
        raise refusal(OUTPUT_ATTENTIONS)
    _check_attention_layers(model, is_root)


def quantization_settings(config: PreTrainedConfig) -> dict[str, Any]:
    settings: Any = getattr(config, "quantization_config", None) or {}
    return dict(settings.to_dict() if hasattr(settings, "to_dict") else settings)


def check_quantization(config: PreTrainedConfig) -> None:
    """`from_pretrained` leaves the others to another package's modules, or drops their scales."""
    if (settings := quantization_settings(config)) and (method := method_of(settings)) not in ("fp8", "mxfp4"):
        Quantization.of(settings)  # which refuses what `load` would
        raise refusal(f"a model that from_pretrained loaded from a {method} checkpoint; use samebits.hf.load")


def check_fp8_scheme(label: str, blocks: Sequence[int] | None, scheme: str) -> None:
    if tuple(blocks or ()) != (128, 128) or scheme.lower() != "dynamic":
        raise refusal(f"{label}, with blocks of {blocks} and {scheme} activations: only 128 x 128 and dynamic")


def _check_attention_layers(model: PreTrainedModel, is_root: bool) -> None:
    layers = list(attention_layers(model))
    if is_root and not layers:
        raise refusal(f"{type(model).__name__}, which has no attention layer")
    for name, layer in layers:
        forward = getattr(layer, "stock", type(layer)).forward
        if "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(forward).__code__.co_names:
            raise refusal(f"{name} ({type(layer).__name__}), which does not use transformers' AttentionInterface")
        if head_dim(layer) > MAX_HEAD_DIM:
            raise refusal(f"head dimension {head_dim(layer)} in {name}: the limit is {MAX_HEAD_DIM}")
