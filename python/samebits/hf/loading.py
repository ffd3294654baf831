"""Loads quantized checkpoints with their own tensors.

transformers' loaders dequantize them, or repack them, unless it has the GPU and the packages for its own kernels. These
two only give the modules parameters of the checkpoint's shapes, and leave the reading to `from_pretrained`.
"""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

import samebits as sb
from samebits.hf import checkpoint, weights
from samebits.hf.patching import Gdn, patch
from samebits.hf.support import check_fp8_scheme, check_quantization, quantization_method


class _Recording(HfQuantizer):
    """Under a quantizer, transformers may take a tensor of any shape, so this keeps those that the modules declared."""

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().preprocess_model(model, *args, **kwargs)
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}
        for module in filter(weights.format_of, model.modules()):
            module._is_hf_initialized = True  # or drawing a missing weight would fail before it could be named


class _Fp8Quantizer(_Recording, FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Mxfp4Quantizer(_Recording):
    """For gpt-oss, whose experts alone are quantized."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for module in model.modules():
            if type(module).__name__ == "GptOssExperts":
                shapes = {name: weights.operand(module, name).shape for name in weights.names(module)}
                weights.store(module, {name: _empty_mxfp4(*shape) for name, shape in shapes.items()})

    def get_weight_conversions(self) -> list[WeightRenaming]:
        return [
            WeightRenaming(f"{name}_{theirs}", name + ours)
            for name in ("gate_up_proj", "down_proj")
            for theirs, ours in (("blocks", ""), ("scales", "_scale_inv"))
        ]

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


def _empty_mxfp4(experts: int, n: int, k: int) -> sb.Quantized:
    blocks = torch.empty(experts, n, k // 32, 16, dtype=torch.uint8, device="meta")
    return sb.Quantized(blocks, torch.empty_like(blocks[..., 0]), "mxfp4")


_LOADERS: dict[str, tuple[Any, Any]] = {
    "fp8": (FineGrainedFP8Config, _Fp8Quantizer),
    "mxfp4": (Mxfp4Config, _Mxfp4Quantizer),
}


def _register(method: str, config: Any, quantizer: Any) -> None:
    """transformers picks a quantizer by its config's `quant_method`."""

    def initialize(self: Any, **fields: Any) -> None:
        config.__init__(self, **fields)
        self.quant_method = method

    register_quantization_config(method)(type(config.__name__, (config,), {"__init__": initialize}))
    register_quantizer(method)(quantizer)


for _method, _loader in _LOADERS.items():
    _register(f"samebits_{_method}", *_loader)


def load(name: str, *, quantize: str | None = None, gdn: Gdn = "recurrent", strict: bool = True, **options: Any) -> Any:
    """Loads a causal language model and patches it. A checkpoint in block-scaled FP8 or in MXFP4 keeps its tensors.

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
    options = {"trust_remote_code": False, **options}
    dtype = options.pop("torch_dtype", torch.bfloat16)
    dtype, may_resize = options.pop("dtype", dtype), options.pop("ignore_mismatched_sizes", False)
    config, options = _config(name, options)
    check_quantization(config)
    method, tensors = quantization_method(config), checkpoint.read_headers(name, config, options)
    options.pop("force_download", None)  # reading the headers has just done it
    published = config.quantization_config if method else {}
    published = published if isinstance(published, dict) else published.to_dict()
    if method == "fp8":
        blocks, scheme = published.get("weight_block_size") or (128, 128), published.get("activation_scheme", "dynamic")
        check_fp8_scheme("a checkpoint", blocks, scheme)
    checkpoint.check_tensors(tensors, method)

    if method:
        for each in config, config.get_text_config():
            each.quantization_config = published | {"quant_method": f"samebits_{method}"}
    # transformers' own error for a tensor of the wrong shape doesn't name it, and its report does.
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    model, report = loaded
    if method:
        model.config.quantization_config = _LOADERS[method][0].from_dict(published)
        model.hf_quantizer.quantization_config = model.config.quantization_config
    checkpoint.check_loaded(model, report, model.hf_quantizer.shapes if method else {}, may_resize and not method)
    return model, report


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
    if (method := quantization_method(model.config)) in _LOADERS:
        config, quantizer = _LOADERS[method]
        quantizer(config.from_dict(model.config.quantization_config)).preprocess_model(model)
