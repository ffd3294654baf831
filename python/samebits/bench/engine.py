"""Times vLLM with the plugin or without it. Each engine has a process of its own, and the whole GPU."""

import importlib.util
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from samebits.bench.report import Entry
from samebits.bench.workloads.base import OURS
from samebits.bench.workloads.models import Shape
from samebits.bench.workloads.serving import STOCK, Serve

RUNS = 3  # the fastest counts, since an engine may compile a kernel in the first
LOAD = 24, 16  # the requests, and the new tokens of each, on which the promise is tried
_SECONDS = 1800  # for one engine's start and all its rows
_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 256,
    "gpu_memory_utilization": 0.85,
    "enable_prefix_caching": False,
    "worker_extension_cls": "samebits.bench.engine.Weights",
}
_GRAPHS = 1, 2, 4, 8, 16, 32, 64, 128, 192, 256


def race(rows: Sequence[Serve], gpu: int) -> list[dict[str, Entry]]:
    """The rows share their model."""
    ours, stock = (_in_own_process(rows, gpu, plugin) for plugin in (True, False))
    return [{OURS: first, STOCK: second} for first, second in zip(ours, stock, strict=True)]


def environment(plugin: bool) -> dict[str, str]:
    """By default vLLM reports its usage, and probes an outside address to learn its own."""
    return {"SAMEBITS_VLLM": str(int(plugin)), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def _in_own_process(rows: Sequence[Serve], gpu: int, plugin: bool) -> Any:
    variables = os.environ | environment(plugin)
    if visible := variables.get("CUDA_VISIBLE_DEVICES", str(gpu) if gpu else ""):
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[min(gpu, visible.count(","))]
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((rows, plugin)))
        command = [sys.executable, "-m", __name__, str(exchange)]
        try:
            child = subprocess.run(command, env=variables, capture_output=True, errors="replace", timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return [Entry(failure=f"no result after {_SECONDS} s")] * len(rows)
        if child.returncode == 0:
            return pickle.loads(exchange.read_bytes())
    # vLLM's last error only says that its worker failed. The worker's own comes first.
    errors = [line for line in (child.stdout + child.stderr).splitlines() if "Error: " in line]
    return [Entry(failure=errors[0][-300:] if errors else f"its process ended with {child.returncode}")] * len(rows)


def start(shape: Shape, folder: Path, plugin: bool, **changes: Any) -> Any:
    import vllm
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape.family]]
    AutoConfig.for_model(shape.family, architectures=architectures, **shape.settings).save_pretrained(folder)
    options = _OPTIONS | {"compilation_config": {"cudagraph_capture_sizes": list(_GRAPHS)}}
    if not plugin and importlib.util.find_spec("flashinfer") is None:
        options["additional_config"] = {"gdn_prefill_backend": "triton"}
    llm = vllm.LLM(str(folder), **options | changes)
    llm.collective_rpc("draw_weights")
    return llm


class Weights:
    """An extension of vLLM's worker, which gives both engines weights from one distribution."""

    model_runner: Any

    def draw_weights(self) -> None:
        """vLLM's own dummy weights are all near 0, and small embeddings would send all tokens to the same experts."""
        model = self.model_runner.get_model()
        torch.manual_seed(0)
        if hasattr(model, "store"):  # the plugin's dummy weights have this distribution, but for the embedding
            model.store.entries["model.embed_tokens.weight"].normal_()
            return
        for name, parameter in model.named_parameters():
            weight = parameter.data
            if "scale" in name:
                weight.fill_(0.02 / 64)
            elif weight.itemsize == 1:
                weight.copy_(torch.randn_like(weight, dtype=torch.bfloat16) * 64)
            else:
                weight.normal_(float(name.endswith("norm.weight")), 1 if "embed_tokens" in name else 0.02)


def measure(llm: Any, row: Serve, runs: int = RUNS) -> Entry:
    seconds = []
    for run in range(runs):
        prompts, before = _prompts(llm, [row.prompt_tokens] * row.requests, run), time.perf_counter()
        _generate(llm, prompts, max_tokens=row.new_tokens, logprobs=0)
        seconds.append(time.perf_counter() - before)
    return Entry(1e6 * min(seconds))


def broken_promise(llm: Any, longest: int) -> str | None:
    """A seeded request must have the same bits alone, under load, and when its tokens are scored as a prompt."""
    prompts = _prompts(llm, random.Random(0).choices(range(1, longest + 1), k=LOAD[0]), 0)
    options = {"max_tokens": LOAD[1], "logprobs": 0, "seed": 0}
    alone, loaded = (_generate(llm, batch, **options)[-1].outputs[0] for batch in (prompts[-1:], prompts))
    (scored,) = _generate(llm, [[*prompts[-1], *alone.token_ids]], max_tokens=1, prompt_logprobs=0)

    def logprobs(steps: Any) -> list[float | None]:
        return [step[x].logprob if x in step else None for x, step in zip(alone.token_ids, steps, strict=True)]

    expected = logprobs(alone.logprobs)
    for where, steps in ("under load", loaded.logprobs), ("as a prompt", scored.prompt_logprobs[len(prompts[-1]) :]):
        if logprobs(steps) != expected:
            return f"wrong result: a request has other log-probabilities {where}"
    return None


def _prompts(llm: Any, lengths: Sequence[int], seed: int) -> list[list[int]]:
    tokens, generator = range(llm.llm_engine.model_config.get_vocab_size()), random.Random(seed)
    return [generator.choices(tokens, k=length) for length in lengths]


def _generate(llm: Any, prompts: Sequence[list[int]], **options: Any) -> Any:
    import vllm

    parameters = vllm.SamplingParams(ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], parameters, use_tqdm=False)


def entries(llm: Any, rows: Sequence[Serve], plugin: bool) -> list[Entry]:
    """Only an engine that keeps the promise gets a time. Stock vLLM makes none."""
    if plugin and (failure := broken_promise(llm, max(row.prompt_tokens for row in rows))):
        return [Entry(failure=failure)] * len(rows)
    return [measure(llm, row) for row in rows]


def _main(exchange: Path) -> None:
    rows, plugin = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(entries(start(rows[0].shape, exchange.parent / "model", plugin), rows, plugin)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
