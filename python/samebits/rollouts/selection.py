"""The rollouts of a file that are to be checked."""

import dataclasses
import hashlib
import heapq
import os
import pickle
import tempfile
from collections.abc import Iterator

from samebits.rollouts.files import PathLike, read
from samebits.rollouts.record import Header, Rollout, check_temperature


class Selection:
    """Reads the whole file at once, so that a bad line is named before a model is loaded and hours are spent.

    The file may be a pipe, and larger than memory, so the chosen rollouts wait in a temporary file. Use it in `with`.

    Args:
        sample: Chooses this many. Which ones depends only on `seed` and on how many the file has.
        temperature: For the rollouts that have none.

    Attributes:
        available: How many rollouts of the file have tokens.
        count, tokens: How many were chosen, and how many log-probabilities those have. Neither is 0.
        header: The file's first.
    """

    def __init__(self, path: PathLike, sample: int | None = None, seed: int = 0, temperature: float = 1.0) -> None:
        if sample is not None and (not isinstance(sample, int) or sample < 1):
            raise ValueError(f"the sample's size is {sample!r}; it must be an integer of at least 1")
        check_temperature("the temperature", temperature)
        self.available = self.count = self.tokens = 0
        self.header: Header | None = None
        self._path, self._largest = os.fspath(path), (0, "")
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for rollout in self._survey() if sample is None else _sampled(self._survey(), sample, seed):
                if rollout.temperature is None:
                    rollout = dataclasses.replace(rollout, temperature=temperature)
                pickle.dump(rollout, self._spool)
                self.count, self.tokens = self.count + 1, self.tokens + len(rollout.token_ids)
            if not self.count:
                raise ValueError(f"{self._path} has no log-probabilities, so there is nothing to check")
        except BaseException:
            self._spool.close()
            raise

    def _survey(self) -> Iterator[Rollout]:
        for rollout in read(self._path):
            if rollout.token_ids:
                self.available, self.header = self.available + 1, self.header or rollout.header
                if (token := max(*rollout.prompt_ids, *rollout.token_ids)) > self._largest[0]:
                    self._largest = token, rollout.place
                yield rollout

    def check_vocabulary(self, size: int) -> None:
        token, place = self._largest
        if token >= size:
            raise ValueError(
                f"{self._path}, {place}: it has the token {token}, and the model's end at {size - 1}; "
                "it may come from another model"
            )

    def __iter__(self) -> Iterator[Rollout]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self.count))

    def __enter__(self) -> "Selection":
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()


def _sampled(rollouts: Iterator[Rollout], size: int, seed: int) -> list[Rollout]:
    """Those with the smallest hashes, in the file's order. `random` may draw otherwise in another version of Python."""
    chosen = heapq.nsmallest(size, enumerate(rollouts), lambda x: hashlib.sha256(f"{seed} {x[0]}".encode()).digest())
    return [rollout for _, rollout in sorted(chosen)]
