"""Takes over vLLM's models, sets what the promise needs, and refuses the options under which it would not hold."""

import functools
import operator
import os
from typing import Any

import transformers
import vllm
from packaging.version import Version
from transformers.models.auto import configuration_auto, modeling_auto
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig, utils
from vllm.logger import init_logger

import samebits as sb
from samebits import nn
from samebits.nn import families
from samebits.nn.schemes import Quantization
from samebits.nn.weights import INPUT_FORMATS
from samebits.vllm.hooks import hook, refusal, replace

logger = init_logger("vllm.samebits")

OLDEST = Version("0.26")
_OLDEST_CAPABILITY = min(10 * arch.major + arch.minor for arch in sb.runtime.architectures())
_CONFIG_CLASSES = configuration_auto.CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
_HYBRIDS = "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"
# These come with a vision tower, which is left out.
_TEXT_OF = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}

# The values that each option may have. `None`, and an option that this version lacks, always pass.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "lora_config": (),
    "watermark_config": (),
    "diffusion_config": (),
    "model_config.runner_type": ("generate",),
    "model_config.model_impl": ("auto", "vllm"),
    "model_config.enable_prompt_embeds": (False,),
    "model_config.enable_return_routed_experts": (False,),
    "load_config.load_format": ("auto", "hf", "safetensors", "pt", "dummy"),  # others may reuse their buffers
    "cache_config.cache_dtype": ("auto", "fp8", "fp8_e4m3", "fp8_e5m2"),
    "cache_config.calculate_kv_scales": (False,),  # they would follow the first batch
    "cache_config.kv_cache_dtype_skip_layers": ([],),
    "cache_config.sliding_window_cache_dtype": ("auto",),
    "cache_config.kv_sharing_fast_prefill": (False,),
    "cache_config.mamba_cache_dtype": ("auto",),
    "cache_config.mamba_ssm_cache_dtype": ("auto", "float32"),
    "cache_config.use_replayssm": (False,),
    "parallel_config.pipeline_parallel_size": (1,),
    "parallel_config.prefill_context_parallel_size": (1,),
    "parallel_config.decode_context_parallel_size": (1,),
    "parallel_config.enable_dbo": (False,),
    "parallel_config.ubatch_size": (0, 1),
    "parallel_config.enable_eplb": (False,),
    "parallel_config.enable_elastic_ep": (False,),
    "parallel_config.enable_ep_weight_filter": (False,),
    "offload_config.uva.cpu_offload_gb": (0,),
    "offload_config.prefetch.offload_group_size": (0,),
    "speculative_config.method": ("ngram", "ngram_gpu"),
    "speculative_config.rejection_sample_method": ("standard",),
    "speculative_config.enable_adaptive_verification": (False,),
    "compilation_config.mode": (CompilationMode.NONE,),  # Inductor drops roundings
    "compilation_config.cudagraph_mode": (CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.FULL_DECODE_ONLY),
}


@functools.cache
def install() -> None:
    if Version(vllm.__version__).release < OLDEST.release:
        raise refusal(f"vLLM {vllm.__version__}; it needs {OLDEST} or newer")
    if os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1") != "1":
        raise refusal("vLLM's first model runner, whose sampler can't be replaced; unset VLLM_USE_V2_MODEL_RUNNER")
    for model_type, architecture in _architectures().items():
        model = "HybridModel" if model_type in _HYBRIDS else "Model"
        vllm.ModelRegistry.register_model(architecture, f"samebits.vllm.model:{model}")

    # A checkpoint may ask for an FP8 cache, under which the bits are not the trainer's. Only the user may choose that.
    replace("vllm.utils.torch_utils", "resolve_kv_cache_dtype_string", lambda given, *_, **__: given)
    stock = hook(VllmConfig, "try_verify_and_update_config")

    def configure_first(config: Any) -> None:
        """Every engine passes here, also one whose model is not ours."""
        if config.model_config is not None:
            configure(config)
        stock(config)

    VllmConfig.try_verify_and_update_config = configure_first


def _architectures() -> dict[str, str]:
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return {name: names[name] for name in (*families.BUILT_IN, *families.REGISTERED) if name in names} | _TEXT_OF


def configure(config: Any) -> None:
    model, text = config.model_config, text_config(config)
    for path, allowed in _ALLOWED.items():
        if (value := _option(config, path)) is not None and value not in allowed:
            shown = "" if path.endswith("_config") else f"={getattr(value, 'name', value)}"
            raise refusal(f"the option {path.rpartition('.')[2]}{shown}")
    if model.dtype.itemsize != 2:
        raise refusal(f"dtype={model.dtype}; it must be bfloat16 or float16")
    quantization(config)
    if model.quantization:  # vLLM asks what its own kernels need, such as 8.9 for ModelOpt's FP8, but they never run
        method = hook("vllm.model_executor.layers.quantization", "get_quantization_config")(model.quantization)
        method.get_min_capability = staticmethod(lambda: _OLDEST_CAPABILITY)

    config.compilation_config.mode = CompilationMode.NONE
    if _option(config, "compilation_config.cudagraph_mode") is None:
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    for key in "mrope_section", "mrope_interleaved":  # text has one position on all of their axes
        (getattr(model.hf_text_config, "rope_parameters", None) or {}).pop(key, None)
    logger.info_once(
        "samebits %s is on for %s, with numerics_version %d", sb.__version__, text.model_type, sb.numerics_version
    )


def _option(config: Any, path: str) -> Any:
    """`None` if it is not set. Later versions mark a default that they have yet to work out."""
    try:
        value = operator.attrgetter(path)(config)
    except AttributeError:
        return None
    return None if hasattr(utils, "is_runtime_default") and utils.is_runtime_default(value) else value


def text_config(config: Any) -> Any:
    """As transformers reads it. vLLM has config classes of its own for some families, with other defaults."""
    given, model = config.model_config.hf_config, config.model_config
    text = model.hf_text_config if given.model_type in _TEXT_OF else given
    try:
        if model.architecture != _architectures().get(given.model_type):
            nn.describe(text)
            raise ValueError("only causal language models are served")
        cls = getattr(transformers, _CONFIG_CLASSES[text.model_type])
        text = cls.from_dict({key: x for key, x in text.to_dict().items() if key != "quantization_config"})
        nn.describe(text)
    except ValueError as error:
        raise refusal(f"the model {model.architecture}: {error}") from error
    return text


def quantization(config: Any) -> tuple[Quantization, str | None]:
    """The checkpoint's, and the format to which a 16-bit checkpoint is rounded."""
    model = config.model_config
    settings = getattr(model.hf_config, "quantization_config", None)
    if settings and settings.get("quant_method") == "gpt_oss_mxfp4":  # as vLLM renames it
        settings = settings | {"quant_method": "mxfp4"}
    own = dict(config.additional_config.get("samebits", {}) if isinstance(config.additional_config, dict) else {})
    if (format := own.pop("quantize", None)) not in (None, *INPUT_FORMATS) or own or (format and settings):
        formats = ", ".join(INPUT_FORMATS)
        raise refusal(f"{config.additional_config}: it may only quantize a 16-bit checkpoint, to one of {formats}")
    if model.quantization and not settings:
        example = """--additional-config '{"samebits": {"quantize": "fp8_128x128"}}'"""
        raise refusal(f"vLLM's own quantization={model.quantization}; use {example}")
    return Quantization.of(settings), format
