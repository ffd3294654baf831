"""Loads a user's model, with errors that say what to do. Code that comes with a model is never run."""

import logging
import sys
import warnings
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

from samebits import hf, runtime
from samebits.cli.compiling import compile_all
from samebits.hf.checkpoint import read_settings
from samebits.hf.loading import declare_quantized_modules, load_unpatched
from samebits.hf.patching import left_on_pytorch
from samebits.hf.support import quantization_settings
from samebits.nn.schemes import Quantization


def load_generator(name: str, *, stock: bool) -> Any:
    """A causal language model, in BF16 unless quantized. A `stock` one also runs once it is unpatched."""
    config = _generator_config(name)
    model = load_unpatched(name)  # which accounts for every tensor, as `from_pretrained` does not
    if not (stock and quantization_settings(model.config)):  # which only transformers' FP8 modules leave there
        return model
    del model
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype="bfloat16", trust_remote_code=False)


def load_patched(name: str, device: str, dtype: str | None, quantize: str | None) -> Any:
    """A wholly patched causal language model. Without a `dtype` it has the type that vLLM would give it."""
    is_fp16 = _generator_config(name).dtype == torch.float16
    model = hf.load(name, dtype=getattr(torch, dtype or ("float16" if is_fp16 else "bfloat16")), quantize=quantize)
    return model.to(device)


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def patch_on(model: Any, device: str) -> list[str]:
    """Patches the model and moves it. Returns what stays on PyTorch, for the command to report."""
    if device != "cpu":
        arch, code = runtime.target(torch.device(device).index)
        compile_all(hf.model_kernels(model, arch=arch), code)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hf.PartialPatchWarning)
        return left_on_pytorch(hf.patch(model, strict=False).to(device))


def batch_sizes(device: str) -> tuple[int, int]:
    """Of the batches to compare a request in."""
    return (2, 3) if device == "cpu" else (8, 32)


def load_without_weights(name: str, dtype: str) -> Any:
    config = _config(name)
    architecture = _architecture(config)
    generator: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if generator and generator.config_class is config.sub_configs.get("text_config"):  # as AutoModelForCausalLM does
        architecture, text = generator, config.get_text_config()
        text.quantization_config = getattr(config, "quantization_config", None)
        config = text
    with torch.device("meta"):
        model = architecture(config).to(getattr(torch, dtype))
    declare_quantized_modules(model)
    return model


def _config(name: str) -> Any:
    # Whatever transformers would log as an error it raises too, and its log prints a user's text as it is.
    transformers.logging.set_verbosity(logging.CRITICAL)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ValueError(f"the folder {name!r} has no config.json")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"can't load {name!r} from a folder or from huggingface.co: {reason}") from error
    except Exception as error:  # a config's validators raise types of their own
        raise ValueError(f"the config.json of {name!r} is not valid: {error}") from error
    if settings := read_settings(name, config, {}):
        Quantization.of(settings)  # which refuses an unknown scheme before any weight is downloaded
        config.quantization_config = settings
    return config


def _generator_config(name: str) -> Any:
    config = _config(name)
    if not issubclass(_architecture(config), transformers.GenerationMixin) or config.is_encoder_decoder:
        raise ValueError(f"{name!r} is a {_architecture(config).__name__}, and not a causal language model")
    return config


def _architecture(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the family's language model or its bare model."""
    for name in config.architectures or ():
        if isinstance(saved := getattr(transformers, name, None), type) and issubclass(saved, PreTrainedModel):
            return saved
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) or MODEL_MAPPING[type(config)]
