"""What a patched model can't compute faithfully, and so refuses."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

IMPLEMENTATION = "samebits"  # our name in transformers' attention and mask interfaces
MAX_HEAD_DIM = 256

STATIC_CACHE = "a static cache; use the default dynamic one"
_OUTPUT_ATTENTIONS = "output_attentions: attention weights are never stored"
_SOFTCAP = "attention with a softcap"

# Models hand these to every attention function, and none of them changes its result.
_BYSTANDERS = frozenset({"position_ids", "cache_position", "token_type_ids", "num_items_in_batch", "shift_labels"})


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


def check_model(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel")
    check_quantization(model.config)
    if model.config.output_attentions:
        raise refusal(_OUTPUT_ATTENTIONS)
    _check_attention_layers(model)


def quantization_method(config: PreTrainedConfig) -> str | None:
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
    return str(getattr(method, "value", method))


def check_quantization(config: PreTrainedConfig) -> None:
    if (method := quantization_method(config)) not in (None, "fp8", "mxfp4"):
        raise refusal(f"a checkpoint that is quantized with {method}: only block-scaled FP8 and MXFP4")


def _check_attention_layers(model: PreTrainedModel) -> None:
    layers = list(attention_layers(model))
    if not layers:
        raise refusal(f"{type(model).__name__}, which has no attention layer")
    for name, layer in layers:
        forward = getattr(layer, "stock", type(layer)).forward
        if "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(forward).__code__.co_names:
            raise refusal(f"{name} ({type(layer).__name__}), which does not use transformers' AttentionInterface")
        if head_dim(layer) > MAX_HEAD_DIM:
            raise refusal(f"head dimension {head_dim(layer)} in {name}: the limit is {MAX_HEAD_DIM}")
        if getattr(layer, "attn_logit_softcapping", None):
            raise refusal(f"{_SOFTCAP}, as in {name}")


def check_call(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook, for what the attention function is not told."""
    if (implementation := model.config._attn_implementation) != IMPLEMENTATION:
        raise refusal(f"a switch to {implementation!r} attention while patched; call samebits.hf.unpatch(model) first")
    if kwargs.get("output_attentions"):
        raise refusal(_OUTPUT_ATTENTIONS)
    if any(isinstance(value, Cache) and value.is_compileable for value in (*args, *kwargs.values())):
        raise refusal(STATIC_CACHE)


def check_attention_arguments(arguments: Mapping[str, Any]) -> None:
    if arguments.get("dropout"):
        raise refusal("attention dropout; call model.eval()")
    if arguments.get("softcap"):
        raise refusal(_SOFTCAP)
    if arguments.get("cu_seq_lens_q") is not None:
        raise refusal("packed sequences (cu_seq_lens_q)")
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name not in _BYSTANDERS:
            raise refusal(f"attention with the extra input {name!r}")
