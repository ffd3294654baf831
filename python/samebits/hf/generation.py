"""Sampling and scoring, with equal log-probabilities."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.utils.logging import tqdm

import samebits as sb
from samebits import rollouts
from samebits.hf import provenance, sharding, weights
from samebits.hf.decoding import Decoder
from samebits.hf.head import Request
from samebits.hf.mask import real_columns
from samebits.hf.packing import check_mask_values, restarts
from samebits.hf.patching import check_wholly_patched
from samebits.hf.support import refusal
from samebits.hf.wrappers import for_inference, unwrapped

Real = float | Sequence[float] | torch.Tensor
Integer = int | Sequence[int] | torch.Tensor

_STEPS_BETWEEN_LOOKS = 8  # a look at whether every request has stopped makes the GPU wait for the host
_QUIET_SECONDS = 2  # before a progress bar appears


@dataclass(frozen=True)
class Generation:
    """It has a row for each sample, and a request's samples are neighbours.

    N is the most tokens that a sample drew. After a sample's end, its tokens and log-probabilities are 0.

    Attributes:
        tokens: `[B, N]`: the new tokens, a stop token included.
        logprobs: `[B, N]`, in FP32: at the request's temperature, before any filter.
        lengths: `[B]`: how many each request drew.
        sequences: `[B, S + N]`: the prompts, padded on the left, and then `tokens`.
        attention_mask: That of `sequences`.
        seeds: `[B]`: with its seed as a request's, each sample can be drawn again alone.
        temperatures: `[B]`, in FP32.
    """

    tokens: torch.Tensor
    logprobs: torch.Tensor
    lengths: torch.Tensor
    sequences: torch.Tensor
    attention_mask: torch.Tensor
    seeds: torch.Tensor
    temperatures: torch.Tensor

    def save(self, path: str | os.PathLike[str], model: nn.Module, *, append: bool = False) -> None:
        """Writes a record for each row, for `samebits verify`. If that fails, the file keeps what it held.

        Args:
            model: The one that drew these, before its weights change. Each record's header describes it.
            append: Whether the records go after those of the file, and not in their place.
        """
        header, width = provenance.header(model), self.sequences.shape[1] - self.tokens.shape[1]
        ids, real = self.sequences[:, :width].cpu(), self.attention_mask[:, :width].cpu().bool()
        prompts = (row[own].tolist() for row, own in zip(ids, real, strict=True))
        columns = (x.tolist() for x in (self.tokens, self.logprobs, self.lengths, self.temperatures))
        records = [
            rollouts.Rollout(prompt, tokens[:length], logprobs[:length], float(str(np.float32(temperature))), header)
            for prompt, tokens, logprobs, length, temperature in zip(prompts, *columns, strict=True)
        ]
        rollouts.write(path, records, append=append)


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor | None = None,
    seeds: Integer,
    max_new_tokens: int = 32,
    temperature: Real = 1.0,
    top_k: Integer | None = None,
    top_p: Real | None = None,
    min_p: Real | None = None,
    stop_tokens: Integer | None = None,
    num_samples: int = 1,
    cuda_graph: bool = True,
    progress: bool | None = None,
) -> Generation:
    """Continues each prompt. A request's tokens and log-probabilities depend only on its prompt, seed and options.

    `seeds` and the options of `sb.sample` are each one value, or one for each request.

    Args:
        model: A causal language model that is wholly patched. It runs in evaluation mode, and keeps its own mode.
        input_ids: `[B, S]`.
        attention_mask: `[B, S]`. The padding may be on either side.
        seeds: With a token's position in its sequence, decides the draw.
        max_new_tokens: The cache is allocated for this many at the start.
        stop_tokens: A request ends with any of these. By default they are the model's end-of-sequence tokens.
        num_samples: For each request. The first has the request's seed, and the others have seeds derived from it.
        cuda_graph: Whether, on a GPU, the steps are replays of one graph. It changes no bit.
        progress: Whether to show a progress bar. By default a terminal gets one once the call has taken 2 seconds.
    """
    inner = unwrapped(model)
    input_ids, mask = _pad_on_the_left(*_checked_inputs(inner, input_ids, attention_mask))
    real_columns(mask, mask.shape[1])  # which refuses a hole
    for name, count in ("max_new_tokens", max_new_tokens), ("num_samples", num_samples):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}; it must be an integer of at least 1")
    if stop_tokens is None:
        stop_tokens = inner.generation_config.eos_token_id
    stops = torch.as_tensor([] if stop_tokens is None else stop_tokens, device=mask.device).long().flatten()
    options = _sampling_options(mask, seeds=seeds, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    seeds = _sample_seeds(torch.as_tensor(options["seeds"], device=mask.device).expand(len(mask)), num_samples)
    input_ids, mask = (x.repeat_interleave(num_samples, 0) for x in (input_ids, mask))
    options = {name: x.repeat_interleave(num_samples) if torch.is_tensor(x) else x for name, x in options.items()}
    cuda_graph = cuda_graph and not sharding.is_sharded(model.modules())
    with _evaluating(inner), weights.rounded_once(inner), _progress_bar(progress, max_new_tokens) as bar:
        decoder = Decoder(for_inference(model), input_ids, mask, max_new_tokens - 1)
        tokens, logprobs = _draw(decoder, options | {"seeds": seeds}, stops, max_new_tokens, cuda_graph, bar)
    temperatures = torch.as_tensor(options["temperature"], dtype=torch.float32, device=mask.device).expand(len(mask))
    return _finish(input_ids, mask, tokens, logprobs, stops, seeds, temperatures)


def _sample_seeds(seeds: torch.Tensor, num_samples: int) -> torch.Tensor:
    """Adding the sample's number would give neighbouring seeds' samples the same draws. SplitMix64 maps 0 to 0."""
    masks = []
    for sample in range(num_samples):
        bits = sample * 0x9E3779B97F4A7C15 % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ bits >> shift) * factor % 2**64
        masks.append(_as_int64("seeds", bits))
    return (seeds[:, None] ^ torch.tensor(masks, device=seeds.device)).flatten()


def _progress_bar(progress: bool | None, total: int) -> Any:
    shown = {"disable": None, "delay": _QUIET_SECONDS} if progress is None else {"disable": not progress}
    return tqdm(total=total, desc="Generating", unit="step", leave=False, **shown)


def _draw(
    decoder: Decoder, options: dict[str, Any], stops: torch.Tensor, max_new_tokens: int, cuda_graph: bool, bar: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probabilities, until every request has stopped."""
    token, logprob = sb.sample(decoder.prompt_logits, positions=decoder.positions, **options, return_logprobs=True)
    tokens, logprobs = token.new_zeros(len(token), max_new_tokens), logprob.new_zeros(len(token), max_new_tokens)

    def step() -> None:
        logits = decoder.logits(token.clamp(min=0))
        decoder.advance()
        drawn = sb.sample(logits, positions=decoder.positions, **options, return_logprobs=True)
        token.copy_(drawn[0])
        logprob.copy_(drawn[1])

    run_step, on_gpu = step, token.is_cuda
    for count in range(1, max_new_tokens + 1):
        tokens[:, count - 1], logprobs[:, count - 1] = token, logprob
        bar.update()
        look = (len(stops) or decoder.groups) and (not on_gpu or count % _STEPS_BETWEEN_LOOKS == 0)
        if count == max_new_tokens or (look and _have_stopped(tokens[:, :count], stops, decoder.groups)):
            break
        if count == 2 and on_gpu and cuda_graph:  # the first step has compiled and loaded the kernels
            run_step = _captured(step, token.device)
        run_step()
    return tokens[:, :count], logprobs[:, :count]


def _have_stopped(tokens: torch.Tensor, stops: torch.Tensor, groups: Sequence[Any]) -> bool:
    """Whether every request has, on all ranks of these groups."""
    flag = torch.isin(tokens, stops).any(1).all().int()
    for group in groups:
        torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group)
    return bool(flag)


@torch.no_grad()
def score(
    model: nn.Module,
    input_ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    temperature: Real = 1.0,
    scored: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's log-probability given those before it, with the bits that `generate` gave it.

    The result is `[B, S]` in FP32, and 0 for padding and for a sequence's first token. `position_ids` that restart pack
    several sequences into a row. `scored` is that of `logprobs`, and the other arguments are those of `generate`.
    """
    with _evaluating(unwrapped(model)):
        options: dict[str, Any] = {"attention_mask": attention_mask, "position_ids": position_ids, "scored": scored}
        scores: torch.Tensor = logprobs(for_inference(model), input_ids, temperature=temperature, **options)
    return scores


def logprobs(
    model: nn.Module,
    input_ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    temperature: Real = 1.0,
    scored: torch.Tensor | None = None,
    return_entropy: bool = False,
    return_aux_loss: bool = False,
) -> Any:
    """`score`, with gradients. The model keeps its mode, and may be in DDP's wrapper. See docs/training.md.

    Args:
        scored: `[B, S]`. Where it is false, as for a prompt, the result is 0 and the head does no work.
        return_entropy: Also returns `[B, S]`: the entropy of the distribution that each token is scored by.
        return_aux_loss: Also returns, last, the auxiliary loss that balances a mixture of experts.
    """
    inner = unwrapped(model)
    input_ids, mask = _checked_inputs(inner, input_ids, attention_mask)
    if getattr(temperature, "requires_grad", False) and torch.is_grad_enabled():
        raise refusal("a temperature that requires grad; detach it")
    temperature = _sampling_options(mask, temperature=temperature)["temperature"]
    wanted = torch.nn.functional.pad(mask[:, :-1] & mask[:, 1:], (1, 0))
    if position_ids is not None:
        wanted &= ~restarts(position_ids.to(mask.device), mask, 0)
    if scored is not None:
        if scored.shape != mask.shape:
            raise ValueError(f"scored has shape {list(scored.shape)}; it must be {list(mask.shape)}")
        wanted &= scored.to(mask.device, torch.bool)
    places = wanted.flatten().nonzero()[:, 0]
    if isinstance(temperature, torch.Tensor):
        temperature = temperature[places // mask.shape[1]]

    request = Request(places - 1, input_ids.flatten()[places], temperature, return_entropy, return_aux_loss)
    inputs = {"attention_mask": None if attention_mask is None else mask, "position_ids": position_ids}
    returned = model(input_ids=input_ids, **inputs, samebits_request=request)
    results = [
        x.new_zeros(mask.numel()).index_copy(0, places, x).view(mask.shape) if x.ndim else x
        for x in map(sharding.uncast, returned, request.results)
    ]
    return tuple(results) if len(results) > 1 else results[0]


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, dropout draws, and gradient checkpointing may keep the cache from the layers."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _checked_inputs(model: Any, input_ids: Any, attention_mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, with 0 for padding, and a boolean mask, on the model's device."""
    check_wholly_patched(model)
    if model.get_output_embeddings() is None:
        raise refusal(f"sampling or scoring with {type(model).__name__}, which has no language-model head")
    if getattr(model.config, "is_causal", None) is False:
        raise refusal("sampling or scoring with is_causal=False in the config, where a token sees those after it")
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        kind = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids is of type {kind}; it must be a tensor of int32 or int64")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], and not empty")
    mask = torch.ones_like(input_ids) if attention_mask is None else torch.as_tensor(attention_mask)
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it must be {list(input_ids.shape)}")

    check_mask_values(mask)
    mask = mask.to(model.device, torch.bool)
    input_ids, vocabulary = input_ids.to(model.device, torch.int64) * mask, model.get_input_embeddings().num_embeddings
    if len(outside := input_ids[(input_ids < 0) | (input_ids >= vocabulary)]):
        raise ValueError(f"input_ids holds {int(outside[0])}; a token must be from 0 to {vocabulary - 1}")
    return input_ids, mask


def _pad_on_the_left(input_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if len(empty := (~mask.any(1)).nonzero()):
        raise ValueError(f"attention_mask leaves request {int(empty[0])} no token; a prompt needs at least one")
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1, keepdim=True)
    columns = (torch.arange(mask.shape[1], device=mask.device) - trailing) % mask.shape[1]
    return input_ids.gather(1, columns), mask.gather(1, columns)


def _sampling_options(mask: torch.Tensor, **given: Any) -> dict[str, Any]:
    """Numbers, or tensors of `[B]`. Every value goes through `sb.sample`'s checks before the model runs."""
    options = {}
    for name, value in given.items():
        values: Any = value.tolist() if hasattr(value, "tolist") else value
        many = isinstance(values, Sequence)
        if many and len(values) != len(mask):
            raise ValueError(f"{name} has {len(values)} values; it must have one for each of {len(mask)} requests")
        values = [_as_int64(name, each) for each in values] if many else _as_int64(name, values)
        for each in values if many else [values]:
            sb.sample(torch.zeros(1, device="cpu"), **{"seeds": 0, "positions": 0, name: each})
        dtype = torch.int64 if name in ("seeds", "top_k") else torch.float32
        options[name] = torch.tensor(values, dtype=dtype, device=mask.device) if many else values
    return options


def _as_int64(name: str, value: Any) -> Any:
    """A seed is taken as its 64 bits, and a `top_k` of -1 keeps all, as 0 does."""
    if name == "seeds" and isinstance(value, Integral) and 2**63 <= int(value) < 2**64:
        return int(value) - 2**64
    return 0 if name == "top_k" and isinstance(value, Integral) and int(value) == -1 else value


def _captured(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph.replay


def _finish(
    input_ids: torch.Tensor,
    mask: torch.Tensor,
    tokens: torch.Tensor,
    logprobs: torch.Tensor,
    stops: torch.Tensor,
    seeds: torch.Tensor,
    temperatures: torch.Tensor,
) -> Generation:
    """Drops what a request drew after it had stopped."""
    stopped = torch.isin(tokens, stops)
    real = stopped.cumsum(1) == stopped
    if len(failed := (real & (tokens < 0)).nonzero()):
        raise RuntimeError(f"request {int(failed[0, 0])} has logits that are NaN or infinite, so no token can be drawn")
    lengths = real.sum(1)
    real, tokens, logprobs = (x[:, : int(lengths.max())] for x in (real, tokens, logprobs))
    tokens, logprobs = tokens.where(real, 0), logprobs.where(real, 0)
    sequences, mask = torch.cat((input_ids, tokens), 1), torch.cat((mask, real), 1).long()
    return Generation(tokens, logprobs, lengths, sequences, mask, seeds, temperatures)
