"""Puts samebits into a model, and takes it out again."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from samebits import runtime
from samebits.hf import weights
from samebits.hf.layers.attention import attention
from samebits.hf.layers.base import combined, stock_class
from samebits.hf.layers.gdn import GatedDeltaNet
from samebits.hf.mask import make_mask
from samebits.hf.padding import step_over_padding
from samebits.hf.plan import make_plan
from samebits.hf.support import IMPLEMENTATION, PartialPatchWarning, check_call, quantization_method, refusal

Model = TypeVar("Model", bound=PreTrainedModel)
Gdn = Literal["recurrent", "chunked"]

# Without a mask function of the same name, transformers drops the padding mask silently.
AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)

_RECORD = "_samebits_patch"


@dataclass(frozen=True)
class _Record:
    quantize: str | None
    gdn: Gdn
    left: list[str]
    implementations: list[tuple[PreTrainedConfig, str]]  # outer configs first: setting one sets those inside it
    hooks: list[RemovableHandle]


def patch(model: Model, *, quantize: str | None = None, gdn: Gdn = "recurrent", strict: bool = True) -> Model:
    """Replaces every operation whose bits can depend on the batch, the padding or the cache, and returns the model.

    It works in place, and copies no weight. A model that is refused stays as it was.

    Args:
        model: In BF16 or FP16, or a checkpoint in block-scaled FP8.
        quantize: A format of `Quantized`, to which the linear layers and experts are rounded for good.
        gdn: "chunked" runs prompts through `gdn_prefill`. That is faster, but scoring no longer has decoding's bits.
        strict: Refuses a model with modules that would stay on PyTorch. If false, a `PartialPatchWarning` names them,
            and the model's linear layers and attention are patched all the same.
    """
    if record := getattr(model, _RECORD, None):
        if quantize not in (None, record.quantize) or gdn != record.gdn:
            raise refusal("a second patch with other options; call samebits.hf.unpatch(model) first")
        if strict:
            _refuse_left(record.left)
        return model
    if getattr(getattr(model, "config", None), "_attn_implementation", None) == IMPLEMENTATION:
        raise refusal("a model that shares its config object with a patched one")
    plan = make_plan(model, quantize, gdn)
    if strict:
        _refuse_left(plan.left, "; strict=False patches the rest")
    elif plan.left:
        message = f"this model's results may still depend on the batch: {', '.join(plan.left)} stay on PyTorch"
        warnings.warn(message, PartialPatchWarning, stacklevel=2)

    if quantize:
        for module in plan.to_quantize:
            weights.quantize(module, quantize)
        vars(model)["save_pretrained"] = _refuse_saving
    for module, replacement in plan.replacements.items():
        stock: type = type(module)
        module.__class__ = combined(replacement, stock)

    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    hooks = [part.register_forward_pre_hook(check_call, with_kwargs=True) for part in parts]
    for decoder in plan.decoders:
        has_gdn = any(isinstance(module, GatedDeltaNet) for module in decoder.modules())
        hook = functools.partial(step_over_padding, gdn=gdn if has_gdn else None)
        hooks.append(decoder.register_forward_pre_hook(hook, with_kwargs=True))
    implementations = [(part.config, part.config._attn_implementation) for part in parts]
    for part in parts:
        part.config._attn_implementation = IMPLEMENTATION
    setattr(model, _RECORD, _Record(quantize, gdn, plan.left, implementations, hooks))
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. Quantized weights that PyTorch can't run return to 16 bits, rounded."""
    if record := vars(model).pop(_RECORD, None):
        for config, implementation in record.implementations:
            config._attn_implementation = implementation
        for hook in record.hooks:
            hook.remove()
        for module in model.modules():
            weights.dequantize(module, model.dtype)
            module.__class__ = stock_class(module)
        if record.quantize:
            del vars(model)["save_pretrained"]
        if quantization_method(model.config) == "mxfp4" and (quantizer := getattr(model, "hf_quantizer", None)):
            quantizer.remove_quantization_config(model)
    return model


def model_kernels(
    model: PreTrainedModel, *, quantize: str | None = None, gdn: Gdn = "recurrent"
) -> list[runtime.Kernel]:
    """Every kernel that the model may run once patched, at any batch size and length. Its weights are not read."""
    if record := getattr(model, _RECORD, None):
        quantize, gdn = record.quantize, record.gdn
    return sorted(make_plan(model, quantize, gdn).kernels)


def left_on_pytorch(model: nn.Module) -> list[str]:
    """What keeps a patched model from the promise."""
    if not (record := getattr(model, _RECORD, None)):
        raise ValueError("the model is not patched; call samebits.hf.patch(model) first")
    return list(record.left)


def check_wholly_patched(model: nn.Module) -> None:
    _refuse_left(left_on_pytorch(model))


def _refuse_left(left: list[str], advice: str = "") -> None:
    if left:
        raise refusal(f"equal bits for a model in which these stay on PyTorch: {', '.join(left)}{advice}")


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise refusal("saving after quantize=, since no loader would apply the scales; call samebits.hf.unpatch(model)")
