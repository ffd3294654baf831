"""Every family and format has `samebits.hf`'s tokens and log-probabilities in vLLM, on any number of ranks."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from engines import DEVICE, assert_equals_hf, drawn, engine, prompts, run, saved
from hf_support import WHOLE, make, publish_fp8, publish_mxfp4
from samebits import hf

PUBLISHED = Path(__file__).parents[1] / "data" / "published"
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}


def copy_published(name, folder):
    """Without the expected results, since vLLM reads every safetensors file."""
    for path in PUBLISHED / name / "model.safetensors", *(PUBLISHED / name).glob("*.json"):
        shutil.copy(path, folder)


@pytest.mark.parametrize("family", WHOLE)
def test_a_family(family, tmp_path):
    with engine(saved(tmp_path, family)) as llm:
        assert_equals_hf(llm, hf.load(tmp_path).to(DEVICE))


def test_fp16_weights_that_are_quantized_on_the_way(tmp_path):
    options = {"dtype": "float16", "additional_config": {"samebits": {"quantize": "fp8_row"}}}
    with engine(saved(tmp_path, "qwen3_moe"), **options) as llm:
        assert_equals_hf(llm, hf.load(tmp_path, dtype=torch.float16, quantize="fp8_row").to(DEVICE))


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "ct_mixed", "ct_nvfp4", "modelopt_fp8_tensor", "modelopt_mixed"])
def test_a_published_checkpoint(name, tmp_path):
    if name in ("fp8", "mxfp4"):
        publish_fp8(make("qwen3_moe"), tmp_path) if name == "fp8" else publish_mxfp4(make("gpt_oss"), tmp_path)
    else:
        copy_published(name, tmp_path)
    with engine(tmp_path) as llm:
        assert_equals_hf(llm, hf.load(tmp_path).to(DEVICE), lengths=(33, 2))


def test_an_a100_takes_a_checkpoint_that_vllms_own_kernels_would_refuse(tmp_path, monkeypatch):
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(8, 0))
    copy_published("modelopt_fp8_tensor", tmp_path)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        assert llm.llm_engine.vllm_config.quant_config.get_name() == "modelopt"


@pytest.mark.parametrize(
    ("ranks", "family", "changes", "format"),
    [
        (2, "olmo2", {"vocab_size": 96}, None),
        (2, "gpt_oss", {}, None),
        (2, "qwen3_5_moe_text", {}, "fp8_128x128"),
        (4, "phi3", {"vocab_size": 96, "tie_word_embeddings": True}, "nvfp4"),
        (4, "qwen3_next", {"linear_num_key_heads": 4}, None),
    ],
)
def test_several_ranks(ranks, family, changes, format, tmp_path):
    if DEVICE == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    options = {"tensor_parallel_size": ranks, "enable_expert_parallel": family == "gpt_oss"}
    folder = saved(tmp_path, family, **HEADS | changes)
    with engine(folder, additional_config={"samebits": {"quantize": format}}, **options) as llm:
        assert_equals_hf(llm, hf.load(tmp_path, quantize=format).to(DEVICE), lengths=(33, 2))


def test_an_fp8_cache_has_the_same_bits_under_any_load(tmp_path):
    batch = prompts(45, 1, 20)
    with engine(saved(tmp_path, "qwen3"), kv_cache_dtype="fp8", enable_prefix_caching=False) as llm:
        (tokens, logprobs), alone = drawn(run(llm, batch, seed=7)[2]), drawn(run(llm, batch[2:], seed=7)[0])
    exact = hf.score(hf.load(tmp_path), torch.tensor([batch[2] + tokens]))[0, -5:].tolist()
    assert (tokens, logprobs) == alone
    assert exact != logprobs == pytest.approx(exact, abs=0.3)


def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path):
    def logprobs():
        with engine(tmp_path, kv_cache_dtype="fp8") as llm:
            return drawn(run(llm, [[1, 2, 3]])[0])[1]

    copy_published("modelopt_fp8_tensor", tmp_path)
    before, tensors = logprobs(), load_file(tmp_path / "model.safetensors")
    small = {name: x / 100 for name, x in tensors.items() if name.endswith("v_scale")}  # so that the values saturate
    save_file({name: x.clone() for name, x in (tensors | small).items()}, tmp_path / "model.safetensors")
    assert logprobs() != before


def test_dummy_weights_give_distinct_results(tmp_path):
    publish_fp8(make("qwen3_moe"), tmp_path)
    with engine(tmp_path, load_format="dummy") as llm:
        assert len(set(drawn(run(llm, prompts(9))[0])[1])) == 5
