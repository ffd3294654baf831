"""Writes the checkpoints in this folder with llm-compressor and ModelOpt, from tiny random models.

    pip install llmcompressor nvidia-modelopt
    python tests/data/published/write.py [NAME ...]

Beside each checkpoint, `expected.safetensors` has the versions of the packages as its metadata, and these tensors:

    ids         a prompt
    original    its logits from the 16-bit model
    simulated   its logits from the tool's simulation of the quantized model, except ModelOpt's NVFP4, which needs a GPU
    MODULE      the matrix as the tool's own package dequantizes it, times `cos(0), cos(1), ...`
"""

import copy
import importlib.metadata
import json
import shutil
import sys
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PACKAGES = "llmcompressor", "compressed-tensors", "nvidia-modelopt", "transformers", "torch"
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
# Every token takes every expert, or a near tie in the router would swamp the error.
MOE = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
MIXTRAL = {"num_local_experts": 3, "num_experts_per_tok": 3}
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_attention_heads": 1}
ROUTERS = ["lm_head", "re:.*\\.gate$"]
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
IDS = torch.randint(1, 32, (8, 24), generator=torch.Generator().manual_seed(1))


def groups(**targets):
    return {f"group_{i}": preset_name_to_scheme(*each) for i, each in enumerate(targets.items())}


def compressed_tensors(model, folder, **recipe):
    data = torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in IDS])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    recipe = QuantizationModifier(**{"ignore": ROUTERS} | recipe)
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, pipeline="basic")
    simulated = model(IDS[:1]).logits
    model.save_pretrained(folder, save_compressed=True)

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = [QuantizationScheme(**group) for group in settings["config_groups"].values()]

    def dequantize(tensors):
        scheme = next(each for each in schemes if (each.weights.num_bits == 4) == ("weight_packed" in tensors))
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]

    return simulated, dequantize


def modelopt(model, folder, preset, rules=()):
    settings = copy.deepcopy(getattr(mtq, preset))
    settings["quant_cfg"] += rules
    mtq.quantize(model, settings, lambda model: model(IDS))
    simulated = None if "NVFP4" in preset else model(IDS[:1]).logits
    export_hf_checkpoint(model, export_dir=folder)

    def dequantize(tensors):
        data, scale = tensors["weight"], tensors["weight_scale"]
        if "weight_scale_2" in tensors:
            matrix = NVFP4QTensor(torch.Size([len(data), 2 * data.shape[1]]), torch.float32, data)
            return matrix.dequantize(scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16})
        if scale.ndim > 1:
            blocks = {"scale": scale.reshape(len(scale), -1), "block_sizes": {-1: 128, -2: 128}}
            return FP8QTensor(data.shape, torch.float32, data).dequantize(**blocks)
        return from_quantized_weight(data, scale.reshape(-1, 1), "fp8", torch.float32)

    return simulated, dequantize


FP8_KV = mtq.FP8_KV_CFG["quant_cfg"]
NO_OUTPUT = [{"quantizer_name": "*o_proj*", "enable": False}]
NO_ATTENTION = [{"quantizer_name": "*self_attn*", "enable": False}]
FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for kind in ("weight", "input")
]
MIXED = groups(FP8_DYNAMIC=["re:.*self_attn.[qkv]_proj", "lm_head"], NVFP4A16=["Linear"])
CHECKPOINTS = {
    "ct_fp8_tensor": ("qwen3_moe", MOE, compressed_tensors, {"scheme": "FP8", "kv_cache_scheme": KV_CACHE}),
    "ct_fp8_channel": ("mixtral", MIXTRAL, compressed_tensors, {"scheme": "FP8_DYNAMIC"}),
    "ct_fp8_block": (
        "llama",
        BLOCKS | {"head_dim": 32},
        compressed_tensors,
        {"scheme": "FP8_BLOCK", "ignore": ["lm_head", "re:.*o_proj"]},
    ),
    "ct_nvfp4": ("qwen3_moe", MOE, compressed_tensors, {"scheme": "NVFP4"}),
    "ct_mixed": ("qwen2", {}, compressed_tensors, {"config_groups": MIXED, "ignore": ["re:.*down_proj"]}),
    "modelopt_fp8_tensor": ("mixtral", MIXTRAL, modelopt, {"preset": "FP8_DEFAULT_CFG", "rules": FP8_KV}),
    "modelopt_fp8_channel": (
        "qwen2",
        {},
        modelopt,
        {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG", "rules": NO_OUTPUT},
    ),
    "modelopt_fp8_block": (
        "llama",
        BLOCKS | {"head_dim": 32},
        modelopt,
        {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "rules": NO_ATTENTION},
    ),
    "modelopt_nvfp4": ("qwen3_moe", MOE, modelopt, {"preset": "NVFP4_DEFAULT_CFG", "rules": NO_ATTENTION}),
    "modelopt_mixed": ("llama", {}, modelopt, {"preset": "NVFP4_DEFAULT_CFG", "rules": FP8_ATTENTION}),
}


@torch.no_grad()
def write(name, scratch):
    family, sizes, tool, options = CHECKPOINTS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | sizes)
    config.initializer_range = 0.8 / config.hidden_size**0.5
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(std=0.3)
    model.save_pretrained(scratch / "original")
    model = AutoModelForCausalLM.from_pretrained(scratch / "original", dtype=torch.bfloat16)
    expected = {"ids": IDS[:1], "original": model(IDS[:1]).logits}
    expected["simulated"], dequantize = tool(model, scratch / "quantized", **options)

    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    for file in "config.json", "hf_quant_config.json", "model.safetensors":
        if (scratch / "quantized" / file).exists():
            shutil.copyfile(scratch / "quantized" / file, folder / file)
    tensors = load_file(folder / "model.safetensors")
    for module in (key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")):
        own = {key.removeprefix(f"{module}."): x for key, x in tensors.items() if key.startswith(f"{module}.")}
        values = dequantize(own).double()
        expected[module] = (values @ torch.arange(values.shape[1]).double().cos()).float()
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    expected = {key: x.contiguous() for key, x in expected.items() if x is not None}
    save_file(expected, folder / "expected.safetensors", versions)


if __name__ == "__main__":
    for checkpoint in sys.argv[1:] or CHECKPOINTS:
        with tempfile.TemporaryDirectory() as temporary:
            write(checkpoint, Path(temporary))
