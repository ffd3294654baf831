"""`hf.generate` and `hf.score`: seeds, options, stop tokens and bad input."""

import pytest
import torch

from hf_support import VOCABULARY, assert_same_bits, batch, make
from samebits import hf
from samebits.nn import losses


@pytest.fixture
def model(device):
    return hf.patch(make("qwen3_next", device))


def test_a_request_draws_the_same_alone_with_its_own_options(model):
    ids, mask = batch("right")
    options = {"seeds": [5, 6, 7], "temperature": [1.5, 0.0, 0.7], "top_k": [0, 0, 9], "top_p": [0.9, 1.0, 1.0]}
    together = hf.generate(model, ids, attention_mask=mask, **options, min_p=0.01, max_new_tokens=12)
    for row, length in enumerate(mask.sum(1)):
        own = {name: values[row] for name, values in options.items()}
        alone = hf.generate(model, ids[row, None, :length], **own, min_p=0.01, max_new_tokens=12, cuda_graph=False)
        assert torch.equal(alone.tokens[0], together.tokens[row])
        assert_same_bits(alone.logprobs[0], together.logprobs[row])
    temperature = torch.tensor(options["temperature"])
    scores = hf.score(model, together.sequences, attention_mask=together.attention_mask, temperature=temperature)
    assert_same_bits(scores[:, -12:], together.logprobs)


def test_seeds_differ_and_a_request_can_be_resumed(model):
    prompt = batch("none")[0][:1]
    first, second = hf.generate(model, prompt.expand(2, -1), seeds=[1, 2], max_new_tokens=10).sequences
    assert not torch.equal(first, second)
    assert torch.equal(hf.generate(model, first[None, :-4], seeds=1, max_new_tokens=4).sequences[0], first)


def test_a_seed_is_its_64_bits_and_a_top_k_of_minus_one_keeps_all(model):
    def draw(**options):
        return hf.generate(model, batch("none")[0], **options, max_new_tokens=4).tokens

    assert torch.equal(draw(seeds=2**63, top_k=-1), draw(seeds=-(2**63)))
    assert torch.equal(draw(seeds=[2**64 - 1, 2**63 + 5, 7], top_k=[-1, 0, -1]), draw(seeds=[-1, 5 - 2**63, 7]))
    assert not torch.equal(draw(seeds=2**63), draw(seeds=0))


def test_a_stop_token_ends_its_own_request(model):
    ids, mask = batch("left")
    free = hf.generate(model, ids, attention_mask=mask, seeds=3, max_new_tokens=20)
    stops = [int(free.tokens[row, column]) for row, column in enumerate((0, 4, 9))]
    lengths = [next(i + 1 for i, token in enumerate(row) if token in stops) for row in free.tokens.tolist()]
    assert len(set(lengths)) > 1

    model.generation_config.eos_token_id = stops
    drawn = hf.generate(model, ids, attention_mask=mask, seeds=3, max_new_tokens=20)
    assert drawn.lengths.tolist() == lengths
    real = drawn.attention_mask[:, ids.shape[1] :]
    assert real.sum(1).tolist() == lengths
    assert torch.equal(drawn.tokens, free.tokens[:, : max(lengths)] * real)
    scores = hf.score(model, drawn.sequences, attention_mask=drawn.attention_mask)
    assert_same_bits(scores[:, ids.shape[1] :], drawn.logprobs)


def test_scores_are_the_log_softmax_of_the_logits(model, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK", 7)
    ids, mask = batch("left", model.device)
    with torch.no_grad():
        logits = model(ids, attention_mask=mask).logits
    expected = (logits[:, :-1].double() / 2).log_softmax(2).gather(2, ids[:, 1:, None])[..., 0] * mask[:, :-1]
    scores = hf.score(model, ids.masked_fill(mask == 0, -100), attention_mask=mask, temperature=2.0)
    torch.testing.assert_close(scores, torch.nn.functional.pad(expected, (1, 0)).float())
    assert hf.score(model, ids[:1, :1]).tolist() == [[0]]


@pytest.mark.gpu
def test_steps_are_replays():
    model, passes = hf.patch(make("gpt_oss", "cuda")), []
    model.register_forward_hook(lambda *_: passes.append(1))
    assert hf.generate(model, batch("none")[0], seeds=0, max_new_tokens=30).tokens.shape == (3, 30)
    assert len(passes) == 3  # the prompt, the first step and the capture


def test_logits_that_are_nan_are_reported(model):
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="request 0 has logits that are NaN"):
        hf.generate(model, batch("none")[0], seeds=0, max_new_tokens=4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": make("llama")}, "not patched"),
        ({"model": hf.patch(make("llama").model)}, "LlamaModel, which has no language-model head"),
        ({"input_ids": [[1, 2]]}, "input_ids is of type list"),
        ({"input_ids": torch.ones(3, dtype=torch.long)}, r"shape \[3\]"),
        ({"input_ids": torch.tensor([[1, VOCABULARY]])}, "holds 97"),
        ({"attention_mask": torch.ones(2, 2)}, r"attention_mask has shape \[2, 2\]"),
        ({"attention_mask": torch.tensor([[1, 1, 1], [0, 0, 0]])}, "request 1 no token"),
        ({"attention_mask": torch.tensor([[1, 1, 1], [1, 0, 1]])}, "hole"),
        ({"seeds": [1, 2, 3]}, "seeds has 3 values"),
        ({"seeds": None}, "seeds"),
        ({"seeds": [0, 2**64]}, "seeds"),
        ({"model": hf.patch(make("llama", is_causal=False))}, "is_causal=False"),
        ({"temperature": [1.0, -1.0]}, "temperature is -1"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"model": hf.patch(make("llama")), "input_ids": torch.ones(2, 3, dtype=torch.long), "seeds": 0}
    with pytest.raises((TypeError, ValueError), match=message):
        hf.generate(**arguments | changes)


def test_each_sample_has_a_seed_of_its_own_and_can_be_drawn_again_alone(device):
    model, (ids, mask) = hf.patch(make("llama", device)), batch("left", device)
    options = {"attention_mask": mask, "seeds": [0, 1, 2**64 - 1], "temperature": [1.0, 0.9, 1.1], "max_new_tokens": 6}
    drawn = hf.generate(model, ids, num_samples=3, **options)
    assert len(drawn.seeds.unique()) == len(drawn.tokens.unique(dim=0)) == 9
    assert drawn.seeds[:2].tolist() == [0, 0xE220A8397B1DCDAF - 2**64]  # SplitMix64's first result
    assert_same_bits(drawn.logprobs[::3], hf.generate(model, ids, **options).logprobs)
    again = hf.generate(model, ids[2:, -3:], seeds=drawn.seeds[-1], temperature=1.1, max_new_tokens=6)
    assert_same_bits(again.logprobs, drawn.logprobs[-1:])
    with pytest.raises(ValueError, match="num_samples is 0"):
        hf.generate(model, ids, num_samples=0, **options)


@pytest.mark.parametrize("progress", [None, False, True])
def test_a_progress_bar_shows_when_it_is_asked_for(progress, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)  # which a command in this process turns off
    model = hf.patch(make("llama"))
    hf.generate(model, torch.ones(1, 2, dtype=torch.int64), seeds=0, max_new_tokens=3, progress=progress)
    assert ("Generating" in capsys.readouterr().err) == bool(progress)
