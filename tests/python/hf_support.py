"""Tiny random models of each family, and batches for them."""

import copy
import inspect
import json
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import samebits as sb
from samebits import hf

VOCABULARY = 97
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 32}
MIXED_LAYERS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
HYBRID = {
    **DECODER,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED_EXPERT = {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 96}
BOTH_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
GEMMA = {**DECODER, **BOTH_WINDOWS, "query_pre_attn_scalar": 24, "final_logit_softcapping": 2.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e3}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.7,
}
GROUPED_EXPERTS = {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 128,
}
WHOLE = {
    "llama": {**DECODER, "tie_word_embeddings": True},
    "mistral": {**DECODER, "sliding_window": 5},
    "qwen2": {**DECODER, **MIXED_LAYERS},
    "qwen3": {**DECODER, "head_dim": 128},
    "qwen3_moe": {**DECODER, **EXPERTS, "norm_topk_prob": False},
    "qwen3_next": SHARED_EXPERT,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": SHARED_EXPERT,
    "gpt_oss": {**DECODER, "num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 5},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA,
    "olmo2": DECODER,
    "olmo3": {**DECODER, **BOTH_WINDOWS, "rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN_ROPE}},
    "olmoe": {**DECODER, "num_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 128},
    "phi3": {**DECODER, "sliding_window": 5, "partial_rotary_factor": 0.75},
    "granite": {**DECODER, **MULTIPLIERS},
    "smollm3": {**DECODER, **BOTH_WINDOWS, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    "mixtral": {
        **DECODER,
        "intermediate_size": 128,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "sliding_window": 5,
    },
    "glm4": DECODER,
    "glm4_moe": {**DECODER, **GROUPED_EXPERTS, "use_qk_norm": True, "attention_bias": True},
}
PARTIAL = {
    "gemma": DECODER,
    "bert": SIZES,
    "modernbert": {**SIZES, "local_attention": 6, "global_attn_every_n_layers": 2},
}
FAMILIES = WHOLE | PARTIAL
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
KEPT = ["lm_head", "mlp.gate", "shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b"]


def make(family, device="cpu", dtype=torch.bfloat16, **changes):
    """Weights large enough that attending to one wrong key shows, and a recurrent state that lasts."""
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    settings = copy.deepcopy({"vocab_size": VOCABULARY} | FAMILIES.get(family, {}) | changes)
    config = AutoConfig.for_model(family, initializer_range=0.12, **tokens, **settings)
    auto = AutoModel if "bert" in family or family in ("mpnet", "t5") else AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(parameter, std=0.3)
        elif name.endswith("gate.weight"):
            parameter.data.copy_(parameter.to(dtype))  # GLM's router is held in FP32, and published in 16 bits
        elif name.endswith("A_log"):
            torch.nn.init.normal_(parameter, mean=-2)
        elif name.endswith("norm.weight"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, std=0.1)
    _without_fla(sys.modules[type(model).__module__])
    return model.to(device)


def _without_fla(modeling):
    """Where FLA is installed, the stock model hands it CPU tensors too."""
    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        if function := getattr(modeling, name, None):
            setattr(modeling, name, inspect.unwrap(function))


def batch(side, device="cpu", lengths=(19, 12, 3)):
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side]
    return (ids * mask).to(device), mask.long().to(device)


def three_models(family, device, gdn="recurrent", **changes):
    """Patched, stock, and stock in FP32. Every token takes every expert, or a near tie would swamp the error."""
    if "num_experts_per_tok" in FAMILIES[family]:
        changes = (
            {"num_experts_per_tok": 9, "topk_group": 3} if family == "glm4_moe" else {"num_experts_per_tok": 5}
        ) | changes
    stock = make(family, device, **changes)
    if family == "gemma2":
        stock.set_attn_implementation("eager")  # PyTorch's SDPA drops the softcap
    exact = copy.deepcopy(stock).float()
    exact.config._experts_implementation = "eager"
    return hf.patch(copy.deepcopy(stock), gdn=gdn, strict=family in WHOLE), stock, exact


def assert_same_bits(first, second):
    assert first.isfinite().all()
    differing = first.float().view(torch.int32) != second.float().view(torch.int32)
    assert first.shape == second.shape
    assert not differing.any(), f"{int(differing.sum())} of {differing.numel()}, first at {differing.nonzero()[0]}"


def publish(model, folder, settings, convert):
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(name, tensor) or {name: tensor}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return tensors


def publish_fp8(model, folder, scale_dtype=torch.float32, **changes):
    def convert(name, tensor):
        if tensor.ndim == 2 and "embed" not in name and not name.removesuffix(".weight").endswith(tuple(KEPT)):
            matrix = sb.quantize(tensor, "fp8_128x128")
            return {name: matrix.data, f"{name}_scale_inv": matrix.scale.to(scale_dtype)}

    kept = [name for name, _ in model.named_modules() if name.endswith(tuple(KEPT))]
    return publish(model, folder, FP8 | {"modules_to_not_convert": kept} | changes, convert)


def publish_mxfp4(model, folder):
    def convert(name, tensor):
        if name.endswith(("gate_up_proj", "down_proj")):
            matrix = sb.quantize(tensor.mT.contiguous(), "mxfp4")
            return {f"{name}_blocks": matrix.data.unflatten(-1, (-1, 16)), f"{name}_scales": matrix.scale}

    return publish(model, folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, convert)
