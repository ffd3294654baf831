"""Starts vLLM on tiny models, and compares what it returns with `samebits.hf`."""

import contextlib
import random
from pathlib import Path

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

from hf_support import VOCABULARY, make
from samebits import hf
from samebits.vllm import model as our_models
from samebits.vllm import register

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.2,
    "generation_config": "vllm",
    **(
        {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]}} if DEVICE == "cuda" else {"enforce_eager": True}
    ),
}


# vLLM would start a process to inspect each class that is registered by name. test_server.py takes that route.
register()
for name, entry in list(vllm.ModelRegistry.models.items()):
    if getattr(entry, "module_name", None) == our_models.__name__:
        vllm.ModelRegistry.register_model(name, getattr(our_models, entry.class_name))


def saved(folder, family, **changes):
    make(family, **changes).save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def engine(folder, **options):
    """A hybrid's pages hold hundreds of tokens, and it caches prefixes only if a step can fill one."""
    is_hybrid = "linear_attention" in (Path(folder) / "config.json").read_text()
    with contextlib.ExitStack() as stack:
        # A start that fails leaves its process groups behind, and the model's type as PyTorch's default.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(cleanup_dist_env_and_memory)
        llm = vllm.LLM(str(folder), **ENGINE | {"enable_prefix_caching": not is_hybrid} | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def prompts(*lengths, vocabulary=VOCABULARY):
    return [random.Random(length).choices(range(1, vocabulary), k=length) for length in lengths]


def run(llm, batch, **options):
    """Request i has the seed i. An option may be a list, with a value for each request."""
    options = {"max_tokens": 5, "logprobs": 0, "ignore_eos": True, "detokenize": False} | options
    each = [{name: x[i] if isinstance(x, list) else x for name, x in options.items()} for i in range(len(batch))]
    parameters = [vllm.SamplingParams(**{"seed": i} | own) for i, own in enumerate(each)]
    return llm.generate([{"prompt_token_ids": ids} for ids in batch], parameters, use_tqdm=False)


def drawn(result, sample=0):
    output = result.outputs[sample]
    tokens = list(output.token_ids)
    return tokens, [step[token].logprob for token, step in zip(tokens, output.logprobs, strict=True)]


def generated(model, prompt, seed, tokens=5, **options):
    result = hf.generate(model, torch.tensor([prompt]), seeds=seed, max_new_tokens=tokens, stop_tokens=(), **options)
    return result.tokens[0].tolist(), result.logprobs[0].tolist()


def assert_equals_hf(llm, model, lengths=(45, 1, 20)):
    """Sampled under load in chunks, and scored as prompts."""
    batch = prompts(*lengths, vocabulary=model.config.vocab_size)
    results = run(llm, batch)
    assert list(map(drawn, results)) == [generated(model, prompt, seed) for seed, prompt in enumerate(batch)]
    ids = batch[-1] + drawn(results[-1])[0]
    (scored,) = run(llm, [ids], max_tokens=1, prompt_logprobs=0)
    logprobs = [step[token].logprob for token, step in zip(ids[1:], scored.prompt_logprobs[1:], strict=True)]
    assert logprobs == hf.score(model, torch.tensor([ids]))[0, 1:].tolist()
    if DEVICE == "cuda":  # Triton's interpreter miscounts 16-bit logits
        logits = model(torch.tensor([ids], device=DEVICE)).logits[0, :-1]
        ranks = [int((row >= row[token]).sum()) for row, token in zip(logits, ids[1:], strict=True)]
        assert ranks == [step[token].rank for token, step in zip(ids[1:], scored.prompt_logprobs[1:], strict=True)]
