"""Losses and gradients of tiny models."""

import torch
from peft import LoraConfig, get_peft_model

from hf_support import assert_same_bits, batch

KINDS = "llama", "qwen3_moe", "qwen3_next"  # dense with tied embeddings, a mixture of experts, and a hybrid
LONG = 70, 64, 50, 41, 3  # an error that is measured on few tokens is noisy


def adapted(model, **changes):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "lm_head"], "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options | changes))


def labelled(side, device="cpu", **sizes):
    """No label follows padding."""
    ids, mask = batch(side, device, **sizes)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where((mask & mask.roll(1, 1)) == 1, -100)}


def loss_of(x):
    """It weighs every element differently."""
    weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(2))
    return (x * weights.to(x.device)).sum()


def gradients(model, loss, **options):
    model.zero_grad()
    loss.backward(**options)
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def distance(ours, exact):
    """Relative, between two tensors or two models' gradients."""
    if isinstance(exact, dict):
        ours, exact = (torch.cat([each[name].flatten().double() for name in exact]) for each in (ours, exact))
    return ((ours.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_same_gradients(first, second):
    assert first.keys() == second.keys()
    assert any(x.any() for x in first.values())
    for name in first:
        assert_same_bits(first[name], second[name])
