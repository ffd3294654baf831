"""examples/sharded_generate.py gives the same bits on 1, 2 and 3 ranks."""

import json
from pathlib import Path

from support import run_python

# One process pays for the imports and forks the ranks. It is a new one, since OpenMP's threads don't survive a fork.
SCRIPT = """
import datetime, json, multiprocessing, os, pathlib, runpy
import torch, torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from samebits import hf

generate_sharded = runpy.run_path(os.environ["EXAMPLE"])["generate_sharded"]
folder = pathlib.Path(os.environ["FOLDER"])
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, vocab_size=97)
model = hf.patch(LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.12, eos_token_id=None)).bfloat16().eval())
prompts = [torch.randint(97, (length,)).tolist() for length in (9, 1, 17, 4, 12)]

def work(rank, ranks):
    store, timeout = f"file://{folder}/store{ranks}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timeout)
    (folder / f"{rank}_of_{ranks}.json").write_text(json.dumps(generate_sharded(model, prompts, 6)))
    dist.destroy_process_group()

fork = multiprocessing.get_context("fork")
workers = [fork.Process(target=work, args=(rank, ranks), daemon=True) for ranks in (1, 2, 3) for rank in range(ranks)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
    assert worker.exitcode == 0
"""


def test_any_number_of_ranks_gives_the_same_results(tmp_path):
    example = Path(__file__).resolve().parents[2] / "examples/sharded_generate.py"
    run_python(SCRIPT, EXAMPLE=example, FOLDER=tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    alone = json.loads((tmp_path / "0_of_1.json").read_text())
    assert [(len(tokens), len(set(logprobs))) for tokens, logprobs in alone] == [(6, 6)] * 5
    assert [json.loads(path.read_text()) for path in tmp_path.glob("*.json")] == [alone] * 6
