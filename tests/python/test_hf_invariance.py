"""A real token's logits and log-probabilities have the same bits, however they come about."""

import copy
import itertools
import re

import pytest
import torch
from transformers import AutoModelForSequenceClassification, DataCollatorWithFlattening, DynamicCache

from hf_support import WHOLE, assert_same_bits, batch, make
from samebits import hf

FORMATS = "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"
CASES = [
    *((family, None) for family in WHOLE),
    *((family, "mxfp4" if family == "gpt_oss" else "fp8_128x128") for family in list(WHOLE)[::2]),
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
    assert not torch.equal(alone(hf.patch(hf.unpatch(model)), ids, mask), chunked)


def test_arguments_by_position_are_padded_alike():
    model = hf.patch(make("qwen3_next")).model
    ids, mask = batch("left")
    assert_same_bits(model(ids, mask)[0][2, -3:], model(inputs_embeds=model.embed_tokens(ids[2:, -3:]))[0][0])


def packed(ids, mask):
    """The real tokens as one row, and their positions."""
    real = mask.bool()
    return ids[real][None], (mask.cumsum(1) - 1)[real][None]


@pytest.mark.parametrize("family", WHOLE)
def test_packed_sequences_have_the_bits_that_they_have_alone(family, device):
    model = hf.patch(make(family, device))
    ids, mask = batch("right", device, (19, 1, 1, 12))
    row, positions = packed(ids, mask)
    result = model(row, position_ids=positions)
    assert_same_bits(result.logits[0], alone(model, ids, mask))
    assert not any(isinstance(value, DynamicCache) for value in result.values())
    assert_same_bits(
        hf.score(model, row, position_ids=positions)[0], hf.score(model, ids, attention_mask=mask)[mask.bool()]
    )


@pytest.mark.parametrize("gdn", ["recurrent", "chunked"])
def test_packed_rows_may_be_padded_and_come_from_a_collator(gdn, device):
    model = hf.patch(make("qwen3_5_text", device), gdn=gdn)
    ids, mask = batch("right", device, (9, 7, 3))
    expected, (row, positions) = alone(model, ids, mask), packed(ids, mask)
    rows, positions, real = (
        torch.cat((torch.nn.functional.pad(x, (2, 0)), torch.nn.functional.pad(x, (0, 2))))
        for x in (row, positions, torch.ones_like(row))
    )
    for given in positions, positions.expand(4, -1, -1):
        assert_same_bits(
            model(rows, attention_mask=real, position_ids=given).logits[real.bool()], expected.repeat(2, 1)
        )

    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    inputs = collate([{"input_ids": tokens[own.bool()].tolist()} for tokens, own in zip(ids, mask, strict=True)])
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    assert_same_bits(model(**inputs).logits[0], expected)


@pytest.mark.parametrize(("family", "format"), [*((family, None) for family in WHOLE), ("qwen3", "fp8_128x128")])
def test_a_hook_sees_its_module_and_the_unfused_pass_has_the_same_bits(family, format, device):
    model = hf.patch(make(family, device), quantize=format)
    ids, _ = batch("none", device)
    fused, seen = model(ids).logits, set()
    hooked = [x for name, x in model.named_modules() if not re.search("act|rotary|conv1d|dropout|layers$", name)]
    for module in hooked:
        module.register_forward_hook(lambda module, *_: seen.add(module))
    assert_same_bits(model(ids).logits, fused)
    assert seen == set(hooked)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
def test_a_reward_has_the_same_bits_in_any_batch(family, device):
    config = make(family, num_labels=1).config
    stock = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").to(device).eval()
    model, (ids, mask) = hf.patch(copy.deepcopy(stock)), batch("right", device)
    rewards = model(ids, attention_mask=mask).logits
    assert_same_bits(
        rewards, torch.cat([model(row[real][None]).logits for row, real in zip(ids, mask.bool(), strict=True)])
    )
    torch.testing.assert_close(rewards.float(), stock.float()(ids, attention_mask=mask).logits, atol=0.05, rtol=0.02)
    with pytest.raises(ValueError, match="no language-model head"):
        hf.score(model, ids)
