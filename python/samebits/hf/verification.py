"""Scores recorded rollouts again, and says why they may differ."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from samebits.hf import provenance, weights
from samebits.hf.scoring import score
from samebits.hf.wrappers import unwrapped
from samebits.rollouts import Header, Rollout, hardware
from samebits.rollouts.files import PathLike
from samebits.rollouts.selection import Selection

Scores = npt.NDArray[np.float32]

_BATCH_TOKENS = {"cpu": 256, "cuda": 8192}  # small on a CPU, where progress would else stand still
_LISTED = 10  # differences, in an exception


@dataclass(frozen=True)
class Difference:
    """A rollout, the log-probabilities that it has here, and the indices of those that are not the recorded ones."""

    rollout: Rollout
    scores: Scores
    indices: npt.NDArray[np.intp]

    def __str__(self) -> str:
        rollout, first = self.rollout, int(self.indices[0])
        token = f"token {first} (id {rollout.token_ids[first]}, position {len(rollout.prompt_ids) + first})"
        values = f"{np.float32(rollout.logprobs[first])!s} in the file and {self.scores[first]!s} here"
        return f"{rollout.place}: {token} has {values}; {len(self.indices)} of {len(self.scores)} differ"


class Verification:
    """One pass over the chosen rollouts. Iterating gives each one's number of tokens, and its difference if any."""

    def __init__(self, model: torch.nn.Module, selection: Selection) -> None:
        self.header, self.differing = provenance.header(model), 0
        selection.check_vocabulary(unwrapped(model).get_input_embeddings().num_embeddings)
        self._model, self._selection = model, selection
        self._explained: set[Header | None] = set()
        self._causes: dict[str, str] = {}  # with the place of the first rollout that each applies to
        self._equal_with_other_weights: str | None = None

    def __iter__(self) -> Iterator[tuple[int, Difference | None]]:
        for batch in _batches(self._selection, _BATCH_TOKENS[unwrapped(self._model).device.type]):
            for rollout, scores in zip(batch, _scores(self._model, batch), strict=True):
                yield len(scores), self._noted(rollout, _difference(rollout, scores))
        if self._equal_with_other_weights and not self.differing:
            message = "was recorded with other weights, although its log-probabilities are equal"
            warnings.warn(f"{self._equal_with_other_weights} {message}", stacklevel=3)

    def _noted(self, rollout: Rollout, difference: Difference | None) -> Difference | None:
        if difference:
            self.differing += 1
            if rollout.header not in self._explained:
                self._explained.add(rollout.header)
                for cause in self._likely_causes(difference):
                    self._causes.setdefault(cause, rollout.place)
        elif rollout.header and _has_other_weights(rollout.header, self.header):
            self._equal_with_other_weights = self._equal_with_other_weights or rollout.place
        return difference

    def _likely_causes(self, difference: Difference) -> list[str]:
        rollout = difference.rollout
        if rollout.header and (causes := list(_header_causes(rollout.header, self.header, self._model))):
            return causes
        for digits in range(16):
            if [round(x, digits) for x in difference.scores.tolist()] == list(rollout.logprobs):
                return [f"its log-probabilities were rounded to {digits} decimals; store them with all their digits"]
        if rollout.temperature != 1:
            raw = replace(rollout, temperature=1.0)
            if not _difference(raw, _scores(self._model, [raw])[0]):
                return [
                    f"its log-probabilities are those of temperature 1, and not of {rollout.temperature}. "
                    "vLLM's ignore the temperature by default"
                ]
        if rollout.header:
            return ["the record was changed, or the model's config was. Its header matches this run"]
        return [
            "unknown, since it has no header. Check the weights, their type and quantization, the temperature, "
            "and that samebits computed it, with this numerics_version"
        ]

    def summary(self) -> list[str]:
        """The lines that follow the differences."""
        chosen, available = self._selection.count, self._selection.available
        rollouts = f"{chosen:,} rollout{'s' * (chosen > 1)}"
        sample = f", in a sample from {available:,}" if chosen < available else ""
        if not self.differing:
            return [f"Equal: all {self._selection.tokens:,} log-probabilities of {rollouts}{sample}."]
        causes = [f"Likely cause, for {place}: {cause}." for cause, place in self._causes.items()]
        return [*causes, f"Different: {self.differing:,} of {rollouts}{sample}."]


def verify(
    model: torch.nn.Module, path: PathLike, *, sample: int | None = None, seed: int = 0, temperature: float = 1.0
) -> int:
    """`samebits verify`, for a model that is loaded and patched. Returns how many rollouts it checked, at least 1.

    Args:
        sample: Checks only this many, which `seed` chooses.
        temperature: For the rollouts that have none.

    Raises:
        AssertionError: If a log-probability differs. It names the first such rollouts, and the likely cause.
        ValueError: If the file has a bad line, or nothing to check.
    """
    with Selection(path, sample, seed, temperature) as selection:
        verification, lines = Verification(model, selection), []
        for _, difference in verification:
            if difference and verification.differing <= _LISTED:
                lines.append(str(difference))
    if lines:
        raise AssertionError("\n".join([*lines, *verification.summary()]))
    return selection.count


def _batches(rollouts: Iterable[Rollout], most_tokens: int) -> Iterator[list[Rollout]]:
    batch: list[Rollout] = []
    tokens = 0
    for rollout in rollouts:
        if batch and tokens + rollout.length > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(rollout)
        tokens += rollout.length
    yield batch


def _scores(model: torch.nn.Module, batch: Sequence[Rollout]) -> list[Scores]:
    """The rollouts of each temperature are packed into one row, so no work goes to padding."""
    packs = {}
    for temperature in {each.temperature for each in batch}:
        own = [each for each in batch if each.temperature == temperature]
        ids = torch.tensor([[token for each in own for token in (*each.prompt_ids, *each.token_ids)]])
        positions = torch.cat([torch.arange(each.length) for each in own])[None]
        scored = torch.cat([torch.arange(each.length) >= len(each.prompt_ids) for each in own])[None]
        device = unwrapped(model).device
        options: dict[str, Any] = {"position_ids": positions.to(device), "scored": scored, "temperature": temperature}
        ends = list(itertools.accumulate(len(each.token_ids) for each in own))
        packs[temperature] = iter(np.split(score(model, ids, **options).cpu()[scored].numpy(), ends))
    return [next(packs[each.temperature]) for each in batch]


def _difference(rollout: Rollout, scores: Scores) -> Difference | None:
    """Compares values in FP32, which is to compare bits but for the sign of a zero. Many JSON tools drop that."""
    indices = np.flatnonzero(np.array(rollout.logprobs, np.float32) != scores)
    return Difference(rollout, scores, indices) if len(indices) else None


def _has_other_weights(then: Header, now: Header) -> bool:
    return bool(then.weights and now.weights and then.weights != now.weights)


def _header_causes(then: Header, now: Header, model: torch.nn.Module) -> Iterator[str]:
    options = [name for name in ("family", "dtype", "quantize") if getattr(then, name) != getattr(now, name)]
    for name in options:
        yield f"it was recorded with {name}={getattr(then, name)}, and this model has {getattr(now, name)}"
    if not options and _has_other_weights(then, now):
        yield "it was recorded with other weights: another checkpoint, training step or adapter"
    if then.numerics_version != now.numerics_version:
        yield (
            f"it was recorded with numerics_version {then.numerics_version}, and this is {now.numerics_version}; "
            f"verify it with samebits {then.version}, or record it again"
        )
    multiplies_fp8 = any((weights.format_of(module) or "").startswith("fp8") for module in model.modules())
    if cause := hardware.likely_cause(then, now, multiplies_fp8=multiplies_fp8):
        yield cause
