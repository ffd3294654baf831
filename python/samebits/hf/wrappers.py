"""Finds the transformers model in what a user passes."""

import sys
from typing import Any

from transformers import PreTrainedModel

from samebits.hf.support import refusal


def unwrapped(model: Any) -> Any:
    """PEFT puts its layers into the model that it wraps, so that model computes what the wrapper does.

    Any other wrapper may compute something else. PEFT is not imported: whoever holds its wrapper has done that.
    """
    if (peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise refusal(f"PEFT's {type(model.active_peft_config).__name__}, whose tokens the wrapper adds; use LoRA")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel or a PeftModel")
    return model
