"""The modules of each family that we have read, and what becomes of them."""

from torch import nn

from samebits.hf.layers import attention, experts, gdn, lora, rotary, rows
from samebits.hf.layers.base import Replacement
from samebits.hf.layers.linear import Linear
from samebits.hf.weights import FP8_MODULES

# By a class's name less the family's prefix. None keeps the stock forward pass: it only calls other modules, moves
# data, and adds or multiplies elementwise, which rounds every element alike.
Parts = dict[str, type[Replacement] | None]

_LLAMA: Parts = {
    "ForCausalLM": None,
    "Model": None,
    "DecoderLayer": None,
    "MLP": rows.Mlp,
    "RMSNorm": rows.Norm,
    "RotaryEmbedding": rotary.Rotary,
    "Attention": attention.Attention,
}
_MOE: Parts = {"SparseMoeBlock": None, "TopKRouter": experts.Router, "Experts": experts.Experts}
_QWEN3_NEXT: Parts = {
    **_LLAMA,
    **_MOE,
    "SparseMoeBlock": experts.SharedExpertBlock,
    "RMSNorm": rows.ZeroCentredNorm,
    "RMSNormGated": rows.GatedNorm,
    "Attention": attention.GatedAttention,
    "GatedDeltaNet": gdn.FusedGatedDeltaNet,
}
_QWEN3_5: Parts = {
    **{name: part for name, part in _QWEN3_NEXT.items() if name != "Model"},  # that one holds the vision tower too
    "TextModel": None,
    "TextRotaryEmbedding": rotary.MultimodalRotary,
    "GatedDeltaNet": gdn.GatedDeltaNet,
}
_GPT_OSS: Parts = {
    **_LLAMA,
    **_MOE,
    "MLP": None,
    "Experts": experts.ClampedExperts,
    "RotaryEmbedding": rotary.PairRotary,
    "Attention": attention.SinkAttention,
}
_FAMILIES = {
    "llama": ("Llama", _LLAMA),
    "mistral": ("Mistral", _LLAMA),
    "qwen2": ("Qwen2", _LLAMA),
    "qwen3": ("Qwen3", _LLAMA),
    "qwen3_moe": ("Qwen3Moe", _LLAMA | _MOE),
    "qwen3_next": ("Qwen3Next", _QWEN3_NEXT),
    "qwen3_5": ("Qwen3_5", _QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5),
    "gpt_oss": ("GptOss", _GPT_OSS),
}


def full_name(cls: type) -> str:
    """Classes go by name, so that no family has to be imported. A subclass may compute anything, and doesn't match."""
    return f"{cls.__module__}.{cls.__name__}"


LORA = "peft.tuners.lora.layer.Linear"
FAMILY_PARTS: Parts = {
    f"transformers.models.{family}.modeling_{family}.{prefix}{name}": part
    for family, (prefix, parts) in _FAMILIES.items()
    for name, part in parts.items()
}
COMMON_PARTS: Parts = {
    full_name(nn.Linear): Linear,
    f"{FP8_MODULES}.FP8Linear": Linear,
    **dict.fromkeys(map(full_name, (nn.Embedding, nn.ModuleList, nn.Identity))),
    LORA: None,
}
# These stand for a part only inside a family's own module, which says how they are used.
INNER_PARTS: Parts = {
    **dict.fromkeys(map(full_name, rows.ACTIVATIONS), rows.Activation),
    f"{FP8_MODULES}.FP8Experts": experts.Experts,
    full_name(nn.Conv1d): None,  # its Gated DeltaNet reads its weight, and never calls it
}
# Likewise inside the dictionaries of a LoRA layer, which have an entry for each adapter.
LORA_PARTS: Parts = {
    full_name(nn.Linear): lora.Factor,
    full_name(nn.Dropout): lora.Dropout,
    **dict.fromkeys(map(full_name, (nn.ModuleDict, nn.ParameterDict, nn.Identity))),
}
