"""Loads quantized checkpoints with their own tensors.

transformers' loaders dequantize them, or repack them, unless it has the GPU and the packages for its own kernels. These
two only give the modules parameters of the checkpoint's shapes, and leave the reading to `from_pretrained`.
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

import samebits as sb
from samebits.hf import weights
from samebits.hf.patching import Gdn, patch
from samebits.hf.support import check_quantization, quantization_method


class _Fp8Quantizer(FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Mxfp4Quantizer(HfQuantizer):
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

    Args:
        name: On the Hugging Face Hub, or a folder.
        quantize: With `gdn` and `strict`, goes to `patch`.
        options: For `from_pretrained`. `dtype` is BF16 by default.
    """
    return patch(load_unpatched(name, **options), quantize=quantize, gdn=gdn, strict=strict)


def load_unpatched(name: str, **options: Any) -> Any:
    """Quantized modules may need the patch to run at all."""
    options = {"dtype": torch.bfloat16, "trust_remote_code": False, **options}
    source = "revision", "cache_dir", "token", "subfolder", "local_files_only", "trust_remote_code"
    config = AutoConfig.from_pretrained(name, **{key: options[key] for key in source if key in options})
    check_quantization(config)
    if not (method := quantization_method(config)):
        return AutoModelForCausalLM.from_pretrained(name, **options)

    published = config.quantization_config
    for each in config, config.get_text_config():
        each.quantization_config = published | {"quant_method": f"samebits_{method}"}
    model: Any = AutoModelForCausalLM.from_pretrained(name, config=config, **options)
    model.config.quantization_config = model.hf_quantizer.quantization_config = _LOADERS[method][0].from_dict(published)
    return model


def declare_quantized_modules(model: Any) -> None:
    """Gives a model without weights the modules that `load` would."""
    if (method := quantization_method(model.config)) in _LOADERS:
        config, quantizer = _LOADERS[method]
        quantizer(config.from_dict(model.config.quantization_config)).preprocess_model(model)
