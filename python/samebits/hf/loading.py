"""Loads quantized checkpoints with their own tensors.

transformers' loaders dequantize them, repack them or drop their scales, unless it has the GPU and the packages for its
own kernels. Block-scaled FP8 goes into transformers' FP8 modules, which can be saved and run unpatched. For all else,
`from_pretrained` skips the quantized matrices, and `samebits.nn.published` reads them.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import FineGrainedFP8Config, QuantizationConfigMixin

from samebits.hf import checkpoint, weights
from samebits.hf.patching import Gdn, patch
from samebits.hf.support import quantization_settings, refusal
from samebits.nn import published
from samebits.nn.schemes import BLOCK_FP8, Quantization


class _Recording(HfQuantizer):
    """Under a quantizer, transformers may take a tensor of any shape, so this keeps those that the modules declared."""

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().preprocess_model(model, *args, **kwargs)
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}
        for module in filter(weights.format_of, model.modules()):
            module._is_hf_initialized = True  # or drawing a missing weight would fail before it could be named


@register_quantization_config("samebits_fp8")
class _Fp8Config(FineGrainedFP8Config):
    """transformers picks a quantizer by its config's `quant_method`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.quant_method: Any = "samebits_fp8"


@register_quantizer("samebits_fp8")
class _Fp8Quantizer(_Recording, FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        pass


@register_quantization_config("samebits_skip")
class _SkipConfig(QuantizationConfigMixin):
    def __init__(self, quant_method: Any, matrices: list[str], patterns: list[str]) -> None:
        self.quant_method, self.matrices, self.patterns = quant_method, matrices, patterns


@register_quantizer("samebits_skip")
class _Skipper(_Recording):
    """Has `from_pretrained` leave out the config's `matrices`, and say nothing of tensors that match its `patterns`."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        settings: Any = self.quantization_config
        matrices, self.skipped = set(settings.matrices), {}
        for path, module, shapes in _holders(model):
            if any(f"{path}.{name}" in matrices for name in shapes):
                self.skipped[path] = shapes
                module._parameters.update(dict.fromkeys(shapes))
                vars(module)["_is_hf_initialized"] = True
        patterns = [*settings.patterns, *(f"^{re.escape(path)}\\." for path in self.skipped)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}
        self.pre_quantized = False  # or a tensor that transformers renames would not take the model's type

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


def _holders(model: Any) -> Iterator[tuple[str, Module, dict[str, tuple[int, ...]]]]:
    """The linear layers and the experts, and their matrices' shapes. A head that shares the embedding is left out."""
    head = model.get_output_embeddings() if getattr(model.config, "tie_word_embeddings", False) else None
    for path, module in model.named_modules():
        if (type(module) is torch.nn.Linear and module is not head) or "gate_up_proj" in module._parameters:
            yield path, module, {name: tuple(weights.operand(module, name).shape) for name in weights.names(module)}


def load(name: str, *, quantize: str | None = None, gdn: Gdn = "recurrent", strict: bool = True, **options: Any) -> Any:
    """Loads a causal language model and patches it. A quantized checkpoint keeps its tensors: see docs/checkpoints.md.

    Every tensor of the checkpoint is used and every weight of the model is loaded, or the error names the tensor.

    Args:
        name: On the Hugging Face Hub, or a folder.
        quantize: With `gdn` and `strict`, goes to `patch`.
        options: For `from_pretrained`. `dtype` is BF16 by default.
    """
    wants_report = options.pop("output_loading_info", False)
    model, report = _load(name, options)
    patch(model, quantize=quantize, gdn=gdn, strict=strict)
    return (model, report) if wants_report else model


def load_unpatched(name: str) -> Any:
    """Quantized modules may need the patch to run at all."""
    return _load(name, {})[0]


def _load(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {"trust_remote_code": False, "use_kernels": False, **options}
    dtype = options.pop("torch_dtype", torch.bfloat16)
    dtype, may_resize = options.pop("dtype", dtype), options.pop("ignore_mismatched_sizes", False)
    config, options = _config(name, options)
    settings = checkpoint.read_settings(name, config, options)
    quantization = Quantization.of(settings)
    if settings and options.get("quantization_config"):
        raise refusal("quantization_config= for a checkpoint that is quantized already")
    skips = bool(settings) and not _is_block_fp8(quantization)
    tensors = checkpoint.read_tensors(name, config, options, "cpu" if skips else "meta")
    matrices, rest = published.split(quantization, tensors)
    matrices = {key: stored for key, stored in matrices.items() if stored.scheme}
    options.pop("force_download", None)  # reading the tensors has just done it

    patterns = [published.CACHE_SCALE.pattern] if quantization.has_cache_scales else []
    skipping = {"quant_method": "samebits_skip", "matrices": list(matrices), "patterns": patterns}
    for each in (config, config.get_text_config()) if settings else ():
        each.quantization_config = skipping if skips else settings | {"quant_method": "samebits_fp8"}
    # transformers' own error for a tensor of the wrong shape doesn't name it, and its report does.
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    model, report = loaded
    quantizer = model.hf_quantizer if settings else None
    checkpoint.check_loaded(model, report, quantizer.shapes if quantizer else {}, may_resize and not settings)
    if quantizer and skips:
        _put_skipped(model, quantizer.skipped, matrices, rest)
        _forget_quantization(model)
    elif quantizer:
        model.config.quantization_config = quantizer.quantization_config = FineGrainedFP8Config(**settings)
    return model, report


def _is_block_fp8(quantization: Quantization) -> bool:
    return any(scheme == BLOCK_FP8 for _, scheme in quantization.targets)


def _put_skipped(
    model: Any, skipped: dict[str, dict[str, Any]], matrices: dict[str, published.Stored], rest: dict[str, Any]
) -> None:
    """`skipped` has the shapes of each module's matrices. `from_pretrained` has said nothing of any tensor in those."""
    inside, device = tuple(f"{path}." for path in skipped), model.device
    wanted, loaded = {f"{path}.{name}" for path in skipped for name in skipped[path]}, model.state_dict()
    if missing := wanted - matrices.keys():
        raise refusal(f"a checkpoint that lacks a quantized {min(missing)}")
    if unused := [
        name for name in (*matrices.keys() - wanted, *rest.keys() - loaded.keys()) if name.startswith(inside)
    ]:
        raise refusal(f"a checkpoint that has tensors that a {type(model).__name__} would not use: {min(unused)}")
    for path, shapes in skipped.items():
        found = {name: matrices[f"{path}.{name}"].matrix() for name in shapes}
        for name, shape in shapes.items():
            if (got := found[name].weight.shape) != shape:
                raise refusal(f"a checkpoint that has {path}.{name} of shape {list(got)} in place of {list(shape)}")
        weights.store(model.get_submodule(path), found, device)


def _forget_quantization(model: Any) -> None:
    """The modules know their formats, as after `quantize=`. A config that `unpatch` leaves must describe 16 bits."""
    for key in "hf_quantizer", "is_quantized", "quantization_method":
        vars(model).pop(key, None)
    for config in model.config, model.config.get_text_config():
        vars(config).pop("quantization_config", None)


def _config(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, with the options that are its fields, and the other options. `from_pretrained` splits them so."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    source = {key: options[key] for key in (*checkpoint.SOURCE, "trust_remote_code", "code_revision") if key in options}
    loader = {key: options.pop(key) for key in ["quantization_config"] if key in options}
    config, rest = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **options)
    return config, {key: value for key, value in rest.items() if key in options} | source | loader


def declare_quantized_modules(model: Any) -> None:
    """Gives a model without weights the modules that `load` would."""
    settings = quantization_settings(model.config)
    if _is_block_fp8(quantization := Quantization.of(settings)):
        _Fp8Quantizer(FineGrainedFP8Config(**settings)).preprocess_model(model)  # type: ignore[no-untyped-call]
        return
    for path, module, shapes in _holders(model):
        found = {name: published.placeholder(quantization, f"{path}.{name}", shape) for name, shape in shapes.items()}
        if matrices := {name: matrix for name, matrix in found.items() if matrix}:
            weights.store(module, matrices)
    _forget_quantization(model)
