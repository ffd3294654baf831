"""Puts samebits into a model, and takes it out again."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from samebits.hf.layers import SamebitsLinear, attention
from samebits.hf.mask import make_mask
from samebits.hf.support import IMPLEMENTATION, check_call, check_model, refusal

Model = TypeVar("Model", bound=PreTrainedModel)

# Without a mask function of the same name, transformers drops the padding mask silently.
AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)

_UNDO = "_samebits_undo"


@dataclass(frozen=True)
class _Undo:
    implementations: list[tuple[PreTrainedConfig, str]]  # outer configs first: setting one sets those inside it
    hooks: list[RemovableHandle]


def patch(model: Model) -> Model:
    """Runs every `nn.Linear` on `sb.gemm` and all attention on `sb.attention`, in place, and returns the model.

    Weights are neither copied nor changed. A model that can't be computed faithfully is refused and left as it was.
    """
    if hasattr(model, _UNDO):
        return model
    if getattr(getattr(model, "config", None), "_attn_implementation", None) == IMPLEMENTATION:
        raise refusal("a model that shares its config object with a patched one")
    check_model(model)

    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    undo = _Undo(
        [(part.config, part.config._attn_implementation) for part in parts],
        [part.register_forward_pre_hook(check_call, with_kwargs=True) for part in parts],
    )
    for part in parts:
        part.config._attn_implementation = IMPLEMENTATION
    _swap_class(model, nn.Linear, SamebitsLinear)
    setattr(model, _UNDO, undo)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. A model that is not patched stays as it is."""
    if undo := vars(model).pop(_UNDO, None):
        for config, implementation in undo.implementations:
            config._attn_implementation = implementation
        for hook in undo.hooks:
            hook.remove()
        _swap_class(model, SamebitsLinear, nn.Linear)
    return model


def _swap_class(model: nn.Module, old: type[nn.Module], new: type[nn.Module]) -> None:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
