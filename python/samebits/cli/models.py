"""Loads a user's model, with errors that say what to do. Code that comes with a model is never run."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
)


def load_generator(name: str) -> tuple[Any, Any]:
    """A causal language model in BF16, and its tokenizer."""
    config = _config(name)
    if not issubclass(_architecture(config), transformers.GenerationMixin) or config.is_encoder_decoder:
        raise ValueError(f"{name!r} is a {_architecture(config).__name__}, and not a causal language model")
    model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype="bfloat16", trust_remote_code=False)
    return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_without_weights(name: str, dtype: str) -> Any:
    config = _config(name)
    with torch.device("meta"):
        return _architecture(config)(config).to(getattr(torch, dtype))


def _config(name: str) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ValueError(f"the folder {name!r} has no config.json")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"can't load {name!r} from a folder or from huggingface.co: {reason}") from error


def _architecture(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the family's language model or its bare model."""
    for name in config.architectures or ():
        if isinstance(saved := getattr(transformers, name, None), type) and issubclass(saved, PreTrainedModel):
            return saved
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) or MODEL_MAPPING[type(config)]
