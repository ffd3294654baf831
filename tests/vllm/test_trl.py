"""TRL's GRPO trainer, sampling through the plugin in a colocated engine."""

import functools
import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState
from peft import LoraConfig
from trl.generation import vllm_generation
from vllm.distributed import cleanup_dist_env_and_memory

from engines import DEVICE, ENGINE, saved
from training_support import assert_same_gradients
from trl_support import train_on_policy, trainer_for


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_generation, "LLM", functools.partial(vllm_generation.LLM, **ENGINE))

    def run(family, adapter=None):
        with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
            options = {"use_vllm": True, "vllm_max_model_length": 32}
            trainer = trainer_for(saved(tmp_path, family), tmp_path, DEVICE, adapter, **options)
            try:
                weights = train_on_policy(trainer)
            finally:
                trainer.vllm_generation.llm.llm_engine.engine_core.shutdown()
                cleanup_dist_env_and_memory()
                AcceleratorState._reset_state(reset_partial_state=True)
        steps = [entry for entry in trainer.state.log_history if "reward" in entry]
        assert {step[f"sampling/importance_sampling_ratio/{end}"] for step in steps for end in ("min", "max")} == {1}
        return weights

    return run


def test_a_run_is_on_policy_and_repeats(train):
    assert_same_gradients(train("llama"), train("llama"))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_run_with_experts_is_on_policy(family, train):
    train(family)


def test_an_adapter_has_the_bits_of_the_merged_weights_that_vllm_gets(train):
    train("qwen3", LoraConfig(r=4, target_modules="all-linear"))
