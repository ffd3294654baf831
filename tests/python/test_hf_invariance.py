"""A real token's logits and log-probabilities have the same bits, however they come about."""

import itertools

import pytest
import torch
from transformers import DynamicCache

from hf_support import WHOLE, assert_same_bits, batch, make
from samebits import hf
from samebits.hf.layers.base import sigmoid

FORMATS = "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"
CASES = [
    *((family, None) for family in WHOLE),
    *((family, "mxfp4" if family == "gpt_oss" else "fp8_128x128") for family in WHOLE),
    *(("qwen3_next", format) for format in FORMATS if format != "fp8_128x128"),
    ("gpt_oss", "fp8_1x128"),
]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def lengths_for(device):
    """A GPU has time for several tiles of keys."""
    return (70, 21, 1) if device == "cpu" else (300, 141, 1, 64, 7)


def alone(model, ids, mask):
    return torch.cat([model(row[real][None]).logits[0] for row, real in zip(ids, mask.bool(), strict=True)])


@pytest.mark.parametrize(("family", "format"), CASES)
def test_alone_padded_decoded_and_scored(family, format, device):
    model = hf.patch(make(family, device), quantize=format, strict=True)
    ids, mask = batch("right", device, lengths_for(device))
    assert_same_bits(model(ids, attention_mask=mask).logits[mask.bool()], alone(model, ids, mask))

    drawn = hf.generate(model, ids, attention_mask=mask, seeds=range(len(ids)), max_new_tokens=7, temperature=0.8)
    ids, mask = drawn.sequences, drawn.attention_mask
    assert_same_bits(hf.score(model, ids, attention_mask=mask, temperature=0.8)[:, -7:], drawn.logprobs)

    cache, width = DynamicCache(config=model.config), ids.shape[1]
    cuts = 0, 1, 2, 40, width - 2, width - 1, width
    parts = [
        model(ids[:, begin:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for begin, end in itertools.pairwise(cuts)
    ]
    assert_same_bits(torch.cat(parts, 1)[mask.bool()], alone(model, ids, mask))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next", "qwen3_5_text", "gpt_oss"])
def test_the_models_own_generate(family, device):
    model = hf.patch(make(family, device))
    ids, mask = batch("left", device)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=mask, do_sample=False, **options)
    assert_same_bits(torch.stack(result.logits, 1)[-1], model(result.sequences[-1:, -9:-1]).logits[0, 2:])
    greedy = hf.generate(model, ids, attention_mask=mask, seeds=0, temperature=0.0, max_new_tokens=6)
    assert torch.equal(greedy.sequences, result.sequences)


@pytest.mark.parametrize("side", ["left", "right"])
def test_chunked_prompts_keep_their_bits_in_a_batch(side, device):
    model = hf.patch(make("qwen3_next", device), gdn="chunked")
    ids, mask = batch(side, device, lengths_for(device))
    chunked = alone(model, ids, mask)
    assert_same_bits(model(ids, attention_mask=mask).logits[mask.bool()], chunked)
    if device != "cpu":  # whose gdn_prefill is the recurrence itself
        assert not torch.equal(alone(hf.patch(hf.unpatch(model)), ids, mask), chunked)


def test_arguments_by_position_are_padded_alike():
    model = hf.patch(make("qwen3_next")).model
    ids, mask = batch("left")
    assert_same_bits(model(ids, mask)[0][2, -3:], model(inputs_embeds=model.embed_tokens(ids[2:, -3:]))[0][0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpus_sigmoid_is_correctly_rounded(dtype):
    x = torch.linspace(-12, 12, 5001).to(dtype)[::3]
    assert torch.equal(sigmoid(x), x.double().sigmoid().to(dtype))
