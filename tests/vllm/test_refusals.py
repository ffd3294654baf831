"""What would not keep the promise stops the start, by name."""

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.v1.worker.gpu.sample import logprob

from engines import engine, saved
from hf_support import DECODER
from samebits import vllm as plugin
from samebits.vllm import options


def refused(folder, message, **given):
    with pytest.raises(ValueError, match=f"(?s)samebits.*{message}"), engine(folder, **given):
        pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_lora": True}, "lora_config"),
        ({"dtype": "float32"}, "dtype=torch.float32"),
        ({"quantization": "fp8"}, "own quantization=fp8.*additional-config"),
        ({"additional_config": {"samebits": {"quantize": "int4"}}}, "int4"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2"),
        ({"compilation_config": {"mode": 3}}, "mode=VLLM_COMPILE"),
        ({"cpu_offload_gb": 1}, "cpu_offload_gb"),
        ({"hf_overrides": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}}, "dynamic"),
    ],
    ids=str,
)
def test_an_option(given, message, tmp_path):
    refused(saved(tmp_path, "llama"), message, **given)


def test_another_family(tmp_path):
    vllm.ModelRegistry.register_model(
        "GemmaForCausalLM", vllm.ModelRegistry.models["GemmaForCausalLM"].load_model_cls()
    )
    refused(saved(tmp_path, "gemma", **DECODER), "GemmaForCausalLM.*unsupported model family")


@pytest.mark.parametrize(
    ("name", "message"), [("model.norm.weight", "lacks model.norm.weight"), ("model.gain", "model.gain")]
)
def test_a_tensor_that_is_missing_or_left_over(name, message, tmp_path):
    tensors = load_file(f"{saved(tmp_path, 'llama')}/model.safetensors")
    if tensors.pop(name, None) is None:
        tensors[name] = torch.ones(1)
    save_file(tensors, tmp_path / "model.safetensors")
    refused(tmp_path, message)


def test_a_hook_that_has_gone(tmp_path, monkeypatch):
    monkeypatch.delattr(logprob, "compute_token_logprobs")
    refused(saved(tmp_path, "llama"), "has no compute_token_logprobs")


def test_an_old_vllm_and_the_first_model_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    with pytest.raises(ValueError, match="first model runner"):
        options.install.__wrapped__()
    monkeypatch.setattr(vllm, "__version__", "0.25.1")
    with pytest.raises(ValueError, match=r"vLLM 0\.25\.1"):
        options.install.__wrapped__()


def test_without_the_variable_nothing_is_installed(monkeypatch):
    monkeypatch.setattr(options, "install", pytest.fail)
    monkeypatch.delenv("SAMEBITS_VLLM")
    plugin.register()
    monkeypatch.setenv("SAMEBITS_VLLM", "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        plugin.register()
