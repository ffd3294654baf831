"""TRL's GRPO trainer on samebits, sampling through `hf.generate`."""

import math
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from hf_support import make
from samebits import hf
from training_support import KINDS, assert_same_gradients

trl = pytest.importorskip("trl", reason="TRL needs Python 3.11")

from datasets import Dataset  # noqa: E402

from samebits.trl import SamplerMismatchWarning  # noqa: E402
from trl_support import tokenizer, train_on_policy, trainer_for  # noqa: E402


@pytest.fixture(autouse=True)
def _own_accelerator(monkeypatch):
    """accelerate keeps its device and precision for the whole process."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("family", KINDS)
def test_a_run_is_on_policy_and_repeats(family, device, tmp_path):
    first, second = (train_on_policy(trainer_for(make(family), tmp_path, device)) for _ in range(2))
    assert_same_gradients(first, second)
    assert not torch.equal(first["model.norm.weight"].cpu(), make(family).model.norm.weight)


def test_master_weights_with_a_reference_model_an_entropy_bonus_and_two_iterations(device, tmp_path):
    make("qwen3_moe").save_pretrained(tmp_path)
    trainer = trainer_for(str(tmp_path), tmp_path, device, beta=0.1, entropy_coef=0.01, num_iterations=2, top_k=20)
    assert {x.dtype for x in train_on_policy(trainer).values()} == {torch.float32}
    first, second = trainer.state.log_history[:2]
    assert first["kl"] == 0 < second["kl"]
    assert first["aux_loss"] > 0


def test_lora_on_a_patched_model_resumes_to_the_same_weights(device, tmp_path):
    def trainer():
        adapter = LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
        return trainer_for(
            hf.patch(make("llama")), tmp_path, device, adapter, beta=0.1, save_strategy="steps", save_steps=1
        )

    expected, resumed = train_on_policy(trainer()), trainer()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same_gradients(dict(resumed.model.named_parameters()), expected)


def test_the_example_trains_with_both_trainers_and_plots_them(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    for each in make("llama"), tokenizer():
        each.save_pretrained(tmp_path)
    example, plot = Path(__file__).resolve().parents[2] / "examples/grpo.py", tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["grpo.py", f"--model={tmp_path}", "--steps=2", "--batch=8", f"--plot={plot}"])
    runpy.run_path(str(example), run_name="__main__")
    ours, stock = map(float, re.findall(r"largest gap was (\S+)", capsys.readouterr().out))
    assert ours == 0 < stock < 0.5
    assert plot.stat().st_size


def test_trls_own_trainer_packs_for_a_patched_model_and_leaves_it_callable(tmp_path):
    model, ids = hf.patch(make("qwen3")), torch.arange(2, 9)[None]
    before, data = hf.score(model, ids), Dataset.from_dict({"input_ids": [[2, 3, 4, 5], [6, 7, 8]]})
    options = {"max_steps": 1, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    args = trl.SFTConfig(str(tmp_path), packing=True, max_length=16, **options)
    trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer()).train()
    assert hf.score(model, ids).sum() > before.sum()


def test_trls_dpo_needs_a_patched_reference_and_then_starts_from_equal_log_probabilities(tmp_path):
    make("qwen3").save_pretrained(tmp_path / "model")
    data = Dataset.from_dict({"prompt": ["5 6 7"] * 2, "chosen": [" 8 9 10"] * 2, "rejected": [" 11 12"] * 2})
    args = trl.DPOConfig(str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)

    def load():
        return hf.patch(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))

    def first_loss(reference):
        return trl.DPOTrainer(load(), reference, args, train_dataset=data, processing_class=tokenizer()).train()[1]

    with pytest.raises(ValueError, match="patched ref_model"):
        first_loss(None)
    assert first_loss(load()) == pytest.approx(math.log(2), abs=1e-6)


def test_a_sampler_with_other_bits_is_reported(tmp_path, monkeypatch):
    generate = hf.generate
    monkeypatch.setattr(hf, "generate", lambda *args, **options: generate(*args, **options | {"temperature": 0.81}))
    with pytest.warns(SamplerMismatchWarning):
        trainer_for(make("llama"), tmp_path, max_steps=1).train()


@pytest.mark.parametrize(
    "options",
    [{"cast_lm_head_to_fp32": True}, {"repetition_penalty": 1.1}, {"top_p": 0.9, "use_vllm": True}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_would_break_the_promise_is_named(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        trainer_for(make("llama"), tmp_path, **options)


def test_a_trl_without_one_of_our_hooks_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_generate_single_turn")
    with pytest.raises(ValueError, match="has no _generate_single_turn"):
        trainer_for(make("llama"), tmp_path)
