"""Real weights, whose outliers and sharp attention random ones lack. SAMEBITS_TEST_MODELS lists names or folders."""

import copy
import os

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from samebits import hf
from samebits.cli.demo import DEFAULT_MODEL

NAMES = os.environ.get("SAMEBITS_TEST_MODELS", DEFAULT_MODEL).replace(",", " ").split()
TEXTS = ["The river rose all night, and by morning the bridge to the old town was", "Two plus two is"]
LONG_TEXT = " ".join(f"On day {day} the river stood {day * 7 % 13} feet above its mark." for day in range(28))
MARGIN = 2  # two BF16 runs round differently, so their distances from FP32 agree only roughly


def is_decoder(name):
    return AutoConfig.from_pretrained(name).architectures[0].endswith("ForCausalLM")


def load(name, device):
    """The patched model, the stock one, the stock one in FP32, and the prompts."""
    decoder = is_decoder(name)
    stock = (AutoModelForCausalLM if decoder else AutoModel).from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left" if decoder else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = TEXTS if str(device) == "cpu" else [*TEXTS, LONG_TEXT]  # a GPU has time for several tiles of keys
    prompts = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    return hf.patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float(), prompts


def assert_agree(what, ours, stock, exact):
    def distance(out, reference):
        return float((out.float() - reference.float()).norm() / reference.float().norm())

    ours_error, stock_error, apart = distance(ours, exact), distance(stock, exact), distance(ours, stock)
    print(f"\n{what}: from FP32, samebits {ours_error:.2e} and stock {stock_error:.2e}; apart {apart:.2e}")
    assert ours_error <= MARGIN * stock_error
    assert apart <= 0.08


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_pretrained_model_agrees_with_stock(name, device):
    ours, *others, prompts = load(name, device)
    real = prompts.attention_mask.bool()
    assert_agree(f"{name} on {device}, prefill", *(model(**prompts)[0][real] for model in (ours, *others)))

    if is_decoder(name):
        new = 6
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        result = ours.generate(**prompts, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(prompts.attention_mask, (0, new), value=1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        scored = (model(result.sequences, **inputs).logits[:, -new - 1 : -1] for model in others)
        assert_agree(f"{name} on {device}, generate", torch.stack(result.logits, 1), *scored)
