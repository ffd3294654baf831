"""Data parallelism. The replicas of a model with experts step together, and an idle one runs empty batches."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest

from engines import DEVICE, drawn, engine, generated, prompts, run, saved
from samebits import hf

BATCHES = prompts(45, 1), prompts(3)


def replica(rank, folder, port):
    place = {"SIZE": len(BATCHES), "RANK": rank, "RANK_LOCAL": rank, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {f"VLLM_DP_{name}": str(value) for name, value in place.items()}
    with engine(folder, enable_expert_parallel=True) as llm:
        assert llm.llm_engine.vllm_config.parallel_config.data_parallel_size == len(BATCHES)
        return list(map(drawn, run(llm, BATCHES[rank], max_tokens=3)))


@pytest.mark.skipif(DEVICE == "cuda", reason="its ranks are forked, and meet over gloo")
def test_two_replicas_under_unequal_loads(tmp_path):
    folder = saved(tmp_path, "qwen3_moe")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ProcessPoolExecutor(len(BATCHES), multiprocessing.get_context("fork")) as pool:
        found = list(pool.map(replica, range(len(BATCHES)), [folder] * 2, [port] * 2, timeout=300))
    model = hf.load(folder)
    assert found == [[generated(model, x, seed, 3) for seed, x in enumerate(batch)] for batch in BATCHES]
