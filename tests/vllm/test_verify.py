"""What vLLM samples under load verifies on a CPU, whatever device it ran on.

After raising `numerics_version`, record the rollouts in tests/data/rollouts again on an H100:

    SAMEBITS_RECORD=tests/data/rollouts pytest tests/vllm/test_verify.py
"""

import os
from pathlib import Path

import pytest

from engines import DEVICE, drawn, engine, prompts, run
from samebits import hf, rollouts
from verify_support import FAMILIES, seeded


@pytest.mark.parametrize("kind", FAMILIES)
def test_rollouts_that_were_sampled_under_load(kind, tmp_path):
    """There are more requests than places, and the prompts are cut into chunks that share steps with decoding."""
    seeded(FAMILIES[kind]).save_pretrained(tmp_path)
    on_gpu = DEVICE == "cuda"
    batch = prompts(*((150, 1, 20, 70, 33, 5) if on_gpu else (35, 1, 9, 2, 3)))
    temperatures = [1.0, 0.7, 1.3, 1.0, 0.7, 1.0][: len(batch)]
    with engine(tmp_path, logprobs_mode="processed_logprobs") as llm:
        results = run(llm, batch, temperature=temperatures, max_tokens=24 if on_gpu else 2)

    model, path = hf.load(tmp_path), Path(os.environ.get("SAMEBITS_RECORD", tmp_path), f"vllm_{kind}.jsonl")
    header, requests = hf.header(model.to(DEVICE)), zip(batch, results, temperatures, strict=True)
    rollouts.write(path, [rollouts.Rollout(ids, *drawn(result), heat, header) for ids, result, heat in requests])
    assert hf.verify(model, path) == len(batch)
    assert hf.verify(model.cpu(), path) == len(batch)
