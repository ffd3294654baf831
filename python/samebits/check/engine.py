"""The trials of a model in vLLM: its tokens and log-probabilities under load must be those of `samebits.hf`."""

import functools
import gc
import os
from typing import Any

import numpy as np
import torch

from samebits import hf
from samebits.check.trial import Trial, same_bits

LENGTHS, NEW_TOKENS = (70, 1, 24), 4
_STEP = 32  # tokens, so that the long prompt is cut, and shares steps with the others


def trials(name: str, device: str) -> list[Trial]:
    """The two take turns on the device, since both may not fit."""
    model = hf.load(name).to(device)
    generator, vocabulary = torch.Generator().manual_seed(0), model.get_input_embeddings().num_embeddings
    prompts = [torch.randint(vocabulary, (1, length), generator=generator) for length in LENGTHS]
    alone = [hf.generate(model, x, seeds=i, max_new_tokens=NEW_TOKENS, stop_tokens=()) for i, x in enumerate(prompts)]
    expected = {
        "sampled tokens": torch.cat([each.tokens[0] for each in alone]).tolist(),
        "sampled log-probabilities": torch.cat([each.logprobs[0] for each in alone]).tolist(),
        "prompt log-probabilities": hf.score(model, prompts[0])[0, 1:].tolist(),
    }
    del model, alone
    gc.collect()
    torch.cuda.empty_cache()

    found = _from_vllm(name, [prompt[0].tolist() for prompt in prompts])
    pairs = {
        what: (np.array(values), np.array(each)) for (what, values), each in zip(expected.items(), found, strict=True)
    }
    return [Trial("vLLM", f"hf's {what}", "", functools.partial(same_bits, [pair])) for what, pair in pairs.items()]


def _from_vllm(name: str, prompts: list[list[int]]) -> tuple[list[Any], ...]:
    os.environ |= {"SAMEBITS_VLLM": "1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has used the GPU
    import vllm

    sizes = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": _STEP}
    llm = vllm.LLM(name, dtype="bfloat16", skip_tokenizer_init=True, enable_prefix_caching=False, **sizes)
    options = {"max_tokens": NEW_TOKENS, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True, "detokenize": False}
    parameters = [vllm.SamplingParams(seed=seed, **options) for seed in range(len(prompts))]
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], parameters, use_tqdm=False)
    steps = [pair for (x,) in (each.outputs for each in results) for pair in zip(x.token_ids, x.logprobs, strict=True)]
    scored = zip(prompts[0][1:], results[0].prompt_logprobs[1:], strict=True)
    return [token for token, _ in steps], *([step[token].logprob for token, step in each] for each in (steps, scored))
