"""Sampling, in which a request's draws depend on nothing but itself."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.utils.logging import tqdm

import samebits as sb
from samebits import rollouts
from samebits.hf import provenance, sharding, weights
from samebits.hf.decoding import Decoder
from samebits.hf.inputs import Integer, Real, as_int64, checked_inputs, evaluating, sampling_options
from samebits.hf.mask import real_columns
from samebits.hf.wrappers import for_inference, unwrapped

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
    input_ids, mask = _pad_on_the_left(*checked_inputs(inner, input_ids, attention_mask))
    real_columns(mask, mask.shape[1])  # which refuses a hole
    for name, count in ("max_new_tokens", max_new_tokens), ("num_samples", num_samples):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}; it must be an integer of at least 1")
    if stop_tokens is None:
        stop_tokens = inner.generation_config.eos_token_id
    stops = torch.as_tensor([] if stop_tokens is None else stop_tokens, device=mask.device).long().flatten()
    options = sampling_options(mask, seeds=seeds, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    seeds = _sample_seeds(torch.as_tensor(options["seeds"], device=mask.device).expand(len(mask)), num_samples)
    input_ids, mask = (x.repeat_interleave(num_samples, 0) for x in (input_ids, mask))
    options = {name: x.repeat_interleave(num_samples) if torch.is_tensor(x) else x for name, x in options.items()}
    cuda_graph = cuda_graph and not sharding.is_sharded(model.modules())
    with evaluating(inner), weights.rounded_once(inner), _progress_bar(progress, max_new_tokens) as bar:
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
        masks.append(as_int64("seeds", bits))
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


def _pad_on_the_left(input_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if len(empty := (~mask.any(1)).nonzero()):
        raise ValueError(f"attention_mask leaves request {int(empty[0])} no token; a prompt needs at least one")
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1, keepdim=True)
    columns = (torch.arange(mask.shape[1], device=mask.device) - trailing) % mask.shape[1]
    return input_ids.gather(1, columns), mask.gather(1, columns)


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
