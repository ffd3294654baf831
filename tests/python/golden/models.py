"""Whole tiny models: the tokens that they sample, those tokens' log-probabilities, and the scores of the prompts."""

from functools import partial

import torch

from emulation import real_cpu
from hf_support import VOCABULARY, WHOLE, make
from samebits import hf
from samebits.check.seeded import Draw

LENGTHS = 140, 9  # the first takes two tiles of keys, and three chunks of `gdn_prefill`


def seeded(family, dtype=torch.bfloat16):
    """Each weight follows from its name alone, so no library's generator or initialization enters."""
    model = make(family, dtype=dtype)
    for name, weight in model.state_dict().items():
        noise = torch.from_numpy(Draw(name, tuple(weight.shape)).normal()) / 8
        mean = -2 if name.endswith("A_log") else 1 if name.endswith("norm.weight") else 0
        weight.copy_((noise + mean).to(dtype))
    return model


def roll_out(model, name, device):
    ids = torch.tensor(Draw(name, (len(LENGTHS), max(LENGTHS))).integers(1, VOCABULARY - 1), device=device)
    mask = (torch.arange(max(LENGTHS), 0, -1) <= torch.tensor(LENGTHS)[:, None]).long().to(device)
    options = {"seeds": [5, 6], "max_new_tokens": 4, "temperature": 0.7, "top_p": 0.9, "stop_tokens": ()}
    drawn = hf.generate(model, ids, attention_mask=mask, cuda_graph=False, progress=False, **options)
    return [drawn.tokens, drawn.logprobs, hf.score(model, ids, attention_mask=mask)]


def call(name, device, *, family, dtype=torch.bfloat16, **options):
    with real_cpu():  # patching tries a miniature in FP16, whose kernels the emulated GPU need not compile
        model = hf.patch(seeded(family, dtype).to(device), **options)
    return roll_out(model, name, device)


def cases():
    for family in WHOLE:
        yield f"model-{family}", partial(call, family=family)
    yield "model-qwen3_next-chunked", partial(call, family="qwen3_next", gdn="chunked")
    for family, format in (
        ("qwen3_moe", "fp8_128x128"),
        ("gpt_oss", "mxfp4"),
        ("llama", "fp8_tensor"),
        ("llama", "fp8_row"),
        ("qwen3_next", "fp8_1x128"),
        ("llama", "mxfp8"),
        ("qwen3_moe", "nvfp4"),
    ):
        yield f"model-{family}-{format}", partial(call, family=family, quantize=format)
    yield "model-llama-fp16", partial(call, family="llama", dtype=torch.float16)
