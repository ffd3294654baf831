"""The benchmark's engine, at a tiny size. It times only one that keeps the promise."""

from dataclasses import replace

import pytest
from vllm.distributed import cleanup_dist_env_and_memory

from engines import ENGINE
from samebits.bench import engine
from samebits.bench.workloads.serving import QWEN3_MOE_FP8, Serve
from samebits.vllm.model import Model

TINY = {"num_hidden_layers": 1, "hidden_size": 128, "vocab_size": 256, "moe_intermediate_size": 128, "num_experts": 8}
SHAPE = replace(QWEN3_MOE_FP8, settings=QWEN3_MOE_FP8.settings | TINY | {"num_attention_heads": 4})


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_row(is_faulty, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "LOAD", (2, 2))
    if is_faulty:
        logits = Model.compute_logits
        monkeypatch.setattr(Model, "compute_logits", lambda model, x: logits(model, x * len(x)))
    llm = engine.start(SHAPE, tmp_path, True, **ENGINE)
    try:
        (entry,) = engine.entries(llm, [Serve(SHAPE, 1, 3, 1)], True)
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
    assert (entry.microseconds is None) == ("other log-probabilities" in (entry.failure or "")) == is_faulty
