"""Real weights, whose outliers and sharp attention random ones lack. SAMEBITS_TEST_MODELS lists names or folders."""

import copy
import os

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_support import assert_same_bits
from samebits import hf
from samebits.cli.demo import DEFAULT_MODEL

NAMES = os.environ.get("SAMEBITS_TEST_MODELS", DEFAULT_MODEL).replace(",", " ").split()
TEXTS = ["The river rose all night, and by morning the bridge to the old town was", "Two plus two is"]
LONG_TEXT = " ".join(f"On day {day} the river stood {day * 7 % 13} feet above its mark." for day in range(28))
PAGE = """\
The village had one road, and the road had one bridge. In spring, when the snow melted in the hills, the river came \
up over the lowest stones, and the children were kept at home until it went down again. Nobody minded much. There \
was bread in every house, and the post could wait a week.

One year the water did not go down. It rained through April and into May, and the miller, who kept a record of such \
things, said that he had never seen the wheel turn so fast. The council met in the school, because the hall was \
under water, and argued for three evenings about whether to build a higher bridge or to buy a boat. The farmers \
wanted the bridge, since a boat could not carry a cart. The shopkeeper wanted the boat, since he would be paying for \
most of the bridge.

In the end they asked an engineer from the city. She walked along the bank for two days, measured the depth of the \
river with a long pole, and told them that the trouble was a fallen tree half a mile downstream. Four men and a \
horse pulled it out the next morning, and by the end of the week the children were back at school."""
MARGIN = 2  # two BF16 runs round differently, so their distances from FP32 agree only roughly


def is_decoder(name):
    return AutoConfig.from_pretrained(name).architectures[0].endswith("ForCausalLM")


def load(name, device):
    """The patched model, the stock one, the stock one in FP32, and the prompts."""
    decoder = is_decoder(name)
    stock = (AutoModelForCausalLM if decoder else AutoModel).from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left" if decoder else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = TEXTS if str(device) == "cpu" else [*TEXTS, LONG_TEXT]  # a GPU has time for several tiles of keys
    prompts = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    return hf.patch(copy.deepcopy(stock), strict=False), stock, copy.deepcopy(stock).float(), prompts


def assert_agree(what, ours, stock, exact):
    def distance(out, reference):
        return float((out.float() - reference.float()).norm() / reference.float().norm())

    ours_error, stock_error, apart = distance(ours, exact), distance(stock, exact), distance(ours, stock)
    print(f"\n{what}: from FP32, samebits {ours_error:.2e} and stock {stock_error:.2e}; apart {apart:.2e}")
    assert ours_error <= MARGIN * stock_error
    assert apart <= 0.08


@pytest.mark.filterwarnings("ignore::samebits.hf.PartialPatchWarning")
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_pretrained_model_agrees_with_stock(name, device):
    ours, *others, prompts = load(name, device)
    real = prompts.attention_mask.bool()
    assert_agree(f"{name} on {device}, prefill", *(model(**prompts)[0][real] for model in (ours, *others)))

    if is_decoder(name):
        new = 6
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        result = ours.generate(**prompts, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(prompts.attention_mask, (0, new), value=1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        scored = (model(result.sequences, **inputs).logits[:, -new - 1 : -1] for model in others)
        assert_agree(f"{name} on {device}, generate", torch.stack(result.logits, 1), *scored)


@torch.no_grad()
def test_perplexity_on_a_page(device):
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16).to(device)
    ids = AutoTokenizer.from_pretrained(DEFAULT_MODEL)(PAGE, return_tensors="pt").input_ids.to(device)
    stock = float(model(ids, labels=ids).loss.exp())
    for format, limit in (None, 0.01), ("fp8_128x128", 0.03):
        scores = hf.score(hf.patch(hf.unpatch(model), quantize=format), ids)
        ours = float(scores[0, 1:].mean().neg().exp())
        print(f"\nperplexity of {ids.numel()} tokens on {device} in {format or 'BF16'}: {ours:.3f}, stock {stock:.3f}")
        assert ours == pytest.approx(stock, rel=limit)

        drawn = hf.generate(model, ids[:, :5], seeds=0, max_new_tokens=3)
        assert_same_bits(hf.score(model, drawn.sequences)[:, 5:], drawn.logprobs)
        assert_same_bits(hf.score(model, ids[:, :5]), scores[:, :5])


@torch.no_grad()
def test_a_greedy_continuation_is_the_stock_models(device):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    model = hf.load(DEFAULT_MODEL).to(device)
    drawn = hf.generate(model, **prompt, seeds=0, temperature=0.0, max_new_tokens=4)
    assert tokenizer.decode(drawn.tokens[0]) == " Paris. Paris is"
    assert torch.equal(model.generate(**prompt, do_sample=False, max_new_tokens=4), drawn.sequences)

    # At temperature 0 every log-probability is 0, so the same tokens are drawn again at temperature 1.
    sampled = hf.generate(model, **prompt, seeds=0, top_k=1, max_new_tokens=4)
    assert torch.equal(sampled.tokens, drawn.tokens)
    assert_same_bits(hf.score(model, sampled.sequences)[:, -4:], sampled.logprobs)
    assert torch.equal(hf.unpatch(model).generate(**prompt, do_sample=False, max_new_tokens=4), drawn.sequences)
