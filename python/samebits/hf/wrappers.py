"""Finds the transformers model in what a user passes."""

import inspect
import sys
from typing import Any

from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from samebits.hf.sharding import is_unit
from samebits.hf.support import refusal

# accelerate's mixed precision turns autocast on, and converts the results to FP32.
_PRECISION_WRAPPERS = "torch.amp.autocast_mode", "accelerate.utils.operations"
_TRL_HEAD = "trl.trainer.utils"  # which hands on every call that doesn't ask for TRL's own head


def unwrapped(model: Any) -> Any:
    """PEFT puts its layers into the model that it wraps, so that model computes what the wrapper does.

    So does the one in DDP's or `torch.compile`'s wrapper. Any other may compute something else. PEFT is not imported:
    whoever holds its wrapper has done that.
    """
    while isinstance(model, DistributedDataParallel | OptimizedModule):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    if (peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise refusal(f"PEFT's {type(model.active_peft_config).__name__}, whose tokens the wrapper adds; use LoRA")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel or a PeftModel")
    return model


def for_inference(model: Any) -> Any:
    """What to call without gradients. A wrapper would only cost time, unless FSDP gathers weights in its call."""
    return model if is_unit(model) else unwrapped(model)


def has_own_forward(model: Any) -> bool:
    """Whether a call reaches the `forward` of its class, through nothing but accelerate's and TRL's wrappers."""
    forward = model.forward
    while (function := getattr(forward, "__func__", forward)) is not type(model).forward:
        # A wrapper takes the `__module__` of what it wraps.
        home = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
        forward = getattr(function, "__wrapped__", None) if home in _PRECISION_WRAPPERS else None
        if home == _TRL_HEAD:
            forward = inspect.getclosurevars(function).nonlocals.get("original_forward")
        if forward is None:
            return False
    return True
