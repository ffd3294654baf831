"""How many of a language model's logits change and gradients change with the batch, the padding and the cache."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samebits import hf
from samebits.check.trial import Finding, Trial

PROMPT_TOKENS, NEW_TOKENS = 24, 8


@dataclass(frozen=True)
class Difference:
    setting: str
    differing: int
    total: int


@dataclass(frozen=True)
class Continuation:
    sequence: torch.Tensor  # `[1, S]`: the prompt and the new tokens
    logits: torch.Tensor  # `[N, vocabulary]`, as they were decoded
    seconds: float


@torch.no_grad()
def continue_greedily(model: Any, prompt: torch.Tensor, tokens: int) -> Continuation:
    """With the model's own `generate`."""
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    start = time.perf_counter()
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)
    sequence = result.sequences.cpu()  # which waits for a GPU
    return Continuation(sequence.to(prompt.device), torch.cat(result.logits), time.perf_counter() - start)


@torch.no_grad()
def scored_again(model: Any, continuation: Continuation) -> torch.Tensor:
    """The new tokens' logits, from one pass."""
    logits: torch.Tensor = model(continuation.sequence[:, :-1]).logits[0, -len(continuation.logits) :]
    return logits.float()


def differences(model: Any, continuation: Continuation, batches: tuple[int, int]) -> list[Difference]:
    """Against the sequence alone in one pass. The first batch is padded on the left, and the second on the right."""
    alone = scored_again(model, continuation)
    return [
        _in_a_batch(model, continuation.sequence[0, :-1], alone, batches[0], "left"),
        _in_a_batch(model, continuation.sequence[0, :-1], alone, batches[1], "right"),
        _compare("Decoded a token at a time", continuation.logits, alone),
    ]


def trials(model: Any, left: list[str], batches: tuple[int, int]) -> list[Trial]:
    """For a patched model, of which `left` stays on PyTorch."""
    vocabulary = model.get_input_embeddings().num_embeddings
    prompt = torch.randint(vocabulary, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).to(model.device)
    found = functools.cache(lambda: differences(model, continue_greedily(model, prompt, NEW_TOKENS), batches))

    def trial(promise: str, measure: Callable[[], Difference]) -> Trial:
        def run() -> Finding:
            each = measure()
            return Finding(each.differing == 0, f"{each.setting}: {each.differing} of {each.total} differ")

        return Trial("model", promise, "", run)

    coverage = Finding(not left, f"left on PyTorch: {', '.join(left) or 'nothing'}")
    sampling = trial("split-invariant", lambda: _sampled_and_scored(model, prompt, NEW_TOKENS, batches[1]))
    trained = functools.cache(lambda: gradient_differences(model, prompt[0], batches[1]))
    training = [
        trial("trains on its own bits", lambda: trained()[0]),
        trial("gradients repeat", lambda: trained()[1]),
        trial("batch-invariant gradients", lambda: trained()[2]),
    ]
    return [
        Trial("model", "wholly patched", "", lambda: coverage),
        trial("batch-invariant", lambda: found()[0]),
        trial("batch-invariant", lambda: found()[1]),
        trial("split-invariant", lambda: found()[2]),
        *([] if left else [sampling, *training]),
    ]


@torch.no_grad()
def _in_a_batch(model: Any, ids: torch.Tensor, alone: torch.Tensor, size: int, side: str) -> Difference:
    """It gives the positions, since the stock model would count the padding."""
    batch, mask = _among_strangers(ids, size, side, model.get_input_embeddings().num_embeddings)
    logits = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return _compare(f"In a batch of {size}, padded on the {side}", logits[-1, mask[-1] == 1][-len(alone) :], alone)


def _sampled_and_scored(model: Any, prompt: torch.Tensor, tokens: int, size: int) -> Difference:
    """The log-probabilities of `hf.generate` in a batch, against those of `hf.score` for that request alone."""
    batch, mask = _among_strangers(prompt[0], size, "left", model.get_input_embeddings().num_embeddings)
    drawn = hf.generate(model, batch, attention_mask=mask, seeds=range(size), max_new_tokens=tokens, stop_tokens=())
    scores = hf.score(model, torch.cat((prompt, drawn.tokens[-1:]), 1))
    return _compare(f"Log-probabilities, sampled in a batch of {size}", drawn.logprobs[-1], scores[0, -tokens:])


def gradient_differences(model: Any, ids: torch.Tensor, size: int) -> list[Difference]:
    """Of `hf.logprobs` in a batch: against `hf.score`, against a second pass, and against the request alone.

    Only the first and the last layer's weights get gradients, since all of them might not fit beside the model.
    """
    layers = model.base_model.layers
    trained = [x for x in dict.fromkeys((*layers[0].parameters(), *layers[-1].parameters())) if x.requires_grad]
    batch, mask = _among_strangers(ids, size, "left", model.get_input_embeddings().num_embeddings)

    def backward(ids: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The log-probabilities, and the gradients of the embeddings and of the weights."""
        embeddings: list[torch.Tensor] = []
        hook = model.get_input_embeddings().register_forward_hook(
            lambda _, __, x: embeddings.append(x.requires_grad_())
        )
        with hook, torch.enable_grad():
            logprobs = hf.logprobs(model, ids, attention_mask=mask)
        return logprobs.detach(), *torch.autograd.grad(logprobs, [*embeddings, *trained], torch.ones_like(logprobs))

    logprobs, *first = backward(batch, mask)
    repeated = [_compare("", x, y.float()) for x, y in zip(first, backward(batch, mask)[1:], strict=True)]
    alone = backward(ids[None], None)[1]
    return [
        _compare("Log-probabilities, with gradients on", logprobs, hf.score(model, batch, attention_mask=mask)),
        Difference("Gradients of a second pass", sum(x.differing for x in repeated), sum(x.total for x in repeated)),
        # Adding 0 makes the two zeros one: a token that the loss doesn't depend on may get either.
        _compare(f"Embeddings' gradients, in a batch of {size}", first[0][-1, -len(ids) :] + 0, alone[0].float() + 0),
    ]


def _among_strangers(ids: torch.Tensor, size: int, side: str, vocabulary: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch and its mask. Our request comes last, and the first is longer."""
    generator, width = torch.Generator().manual_seed(size), len(ids) + 3
    lengths = torch.randint(1, width, (size,), generator=generator)
    lengths[0], lengths[-1] = width, len(ids)
    mask = torch.arange(width) < lengths[:, None]
    mask = mask.flip(1) if side == "left" else mask
    batch = torch.randint(vocabulary, (size, width), generator=generator)
    batch[-1, mask[-1]] = ids.cpu()
    return batch.to(ids.device), mask.long().to(ids.device)


def _compare(setting: str, first: torch.Tensor, second: torch.Tensor) -> Difference:
    """NaN has the same bits everywhere, and is no result."""
    differing = (first.float().view(torch.int32) != second.view(torch.int32)) | ~first.isfinite()
    return Difference(setting, int(differing.sum()), differing.numel())
