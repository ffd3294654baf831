"""vLLM's sampling options keep their meaning, and a request's results don't depend on the others' options."""

import math

import pytest
import torch

import samebits as sb
from engines import DEVICE, drawn, engine, generated, prompts, run, saved
from samebits import hf, reference

(PROMPT,) = prompts(9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def model(folder):
    return hf.load(folder).to(DEVICE)


def logits_after(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids], device=DEVICE)).logits[0, -1].float().cpu()


class TestRawLogprobs:
    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, max_logprobs=97) as llm:
            yield llm

    def test_each_filter_draws_the_tokens_of_hf(self, llm, model):
        options = {
            "temperature": [0.0, 0.7, 1.3, 1.0],
            "top_k": [0, 5, 0, 0],
            "top_p": [1, 0.9, 0.5, 1],
            "min_p": [0, 0, 0, 0.2],
        }
        for i, result in enumerate(run(llm, [PROMPT] * 4, **options)):
            tokens, logprobs = drawn(result)
            assert tokens == generated(model, PROMPT, i, **{name: values[i] for name, values in options.items()})[0]
            assert logprobs == hf.score(model, torch.tensor([PROMPT + tokens]))[0, -5:].tolist()

    def test_each_of_n_samples_has_the_next_seed(self, llm, model):
        (result,) = run(llm, [PROMPT], n=3, seed=10)
        assert [drawn(result, i) for i in range(3)] == [generated(model, PROMPT, 10 + i) for i in range(3)]

    def test_biases_and_penalties(self, llm, model):
        bias, penalties = (
            {5: 4.0, 6: -100.0},
            {"frequency_penalty": 1.5, "presence_penalty": 0.25, "repetition_penalty": 2.0},
        )
        tokens, logprobs = drawn(run(llm, [PROMPT, PROMPT], logit_bias=[bias, None], max_tokens=6, **penalties)[0])
        for count, token in enumerate(tokens):
            x, counts = (
                logits_after(model, PROMPT + tokens[:count]),
                torch.tensor([0, *tokens[:count]]).bincount(minlength=97),
            )
            assert logprobs[count] == sb.log_softmax(x)[token]
            x[list(bias)] += torch.tensor(list(bias.values()))
            seen, counts[0] = list({*PROMPT, *tokens[:count]}), counts[0] - 1
            x[seen] *= torch.where(x[seen] > 0, 0.5, 2.0)
            assert token == sb.sample(x - 1.5 * counts - 0.25 * (counts > 0), 0, len(PROMPT) + count)

    def test_the_best_tokens_come_in_a_stable_order(self, llm, model):
        x = logits_after(model, PROMPT)
        order, expected = x.sort(descending=True, stable=True).indices.tolist(), sb.log_softmax(x).tolist()
        assert len(x.unique()) < len(x)
        for count, result in zip(
            (3, 97), run(llm, [PROMPT] * 2, logprobs=[3, 97], max_tokens=1, temperature=0.0), strict=True
        ):
            assert [(token, x.logprob) for token, x in result.outputs[0].logprobs[0].items()] == [
                (i, expected[i]) for i in order[:count]
            ]


class TestProcessedLogprobs:
    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, max_logprobs=97, logprobs_mode="processed_logprobs") as llm:
            yield llm

    def test_without_filters_they_are_those_of_hf_beside_any_request(self, llm, model):
        result, _ = run(llm, [PROMPT] * 2, temperature=0.7, top_p=[1.0, 0.5], min_p=[0.0, 0.1], top_k=[0, 9])
        assert drawn(result) == generated(model, PROMPT, 0, temperature=0.7)

    @pytest.mark.parametrize(
        "filters", [{"top_k": 9}, {"top_p": 0.6}, {"min_p": 0.3}, {"min_p": 0.3, "top_p": 0.6}], ids=str
    )
    def test_they_are_those_of_the_filtered_distribution(self, filters, llm, model):
        """vLLM applies `min_p` first."""
        x, others = logits_after(model, PROMPT), {name: value for name, value in filters.items() if name != "min_p"}
        x[reference.distribution(x, temperature=2.0, min_p=filters.get("min_p", 0)) == 0] = -math.inf
        expected = reference.distribution(x, temperature=2.0, **others)
        (result,) = run(llm, [PROMPT], temperature=2.0, logprobs=97, max_tokens=1, **filters)
        found = result.outputs[0].logprobs[0]
        assert [math.exp(found[token].logprob) for token in range(97)] == pytest.approx(expected.tolist(), abs=1e-6)
        assert drawn(result)[0] == [sb.sample(x, 0, len(PROMPT), temperature=2.0, **others)]
