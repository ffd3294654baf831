"""Tiny models whose weights are the same on every machine, so that rollouts which were recorded elsewhere verify."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_support import VOCABULARY, make
from samebits.check.seeded import Draw

SAMPLES = Path(__file__).parents[1] / "data" / "rollouts"
FAMILIES = {"dense": "llama", "moe": "qwen3_moe", "hybrid": "qwen3_next"}


def seeded(family, **changes):
    """PyTorch's own draws follow the CPU's vector width."""
    model = make(family, **changes)
    for name, weight in model.named_parameters():
        middle = -2 if name.endswith("A_log") else 1 if name.endswith("norm.weight") else 0
        weight.data.copy_(torch.from_numpy(Draw(name, tuple(weight.shape)).normal() / 8 + middle))
    return model


def save_with_tokenizer(folder):
    """The dense model, whose words are "é0", "é1" and so on."""
    seeded("llama").save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"é{i}": i for i in range(VOCABULARY)}, unk_token="é0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}é1 {{ message.content }} é2{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, pad_token="é0").save_pretrained(folder)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def written(path, values):
    path.write_text("".join(f"{json.dumps(value)}\n" for value in values))
    return path
