"""One workload on a GPU: its inputs, its contestants, and a race in which only right answers get a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from samebits.bench import timing
from samebits.bench.operands import tensors
from samebits.bench.report import Entry, describe
from samebits.bench.timing import Contestant
from samebits.bench.workloads.base import OURS, PLAIN, Peer, Workload

# Over all sets. Loads that are marked to leave L2 first let older lines stay, so a few times its size is not enough.
INPUT_BYTES = 2 << 30
PEER_TOLERANCE = 0.25  # a peer is not held to our accuracy, but it must compute the same thing


class Leg(NamedTuple):
    """A contestant, with the contest whose inputs it runs on and the error that it is allowed."""

    contest: "Contest"
    contestant: Contestant
    tolerance: float
    captured: bool = True
    finish: Callable[[Any], Any] | None = None

    def timer(self) -> timing.Replay | timing.Eager:
        return timing.capture(self.contestant) if self.captured else timing.Eager(self.contestant)


Rivals = Mapping[str, Sequence[Leg]]
"""A rival's time is the sum over its legs."""


class Contest:
    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        self.workload, self._device = workload, device
        sets = min(math.ceil(INPUT_BYTES / workload.input_bytes), workload.most_sets)
        generator = torch.Generator(device).manual_seed(0)
        self.inputs = [workload.operands(generator) for _ in range(sets)]
        self._options = workload.options(device)
        self._originals = [(x, x.clone()) for x in tensors([self.inputs[0][index] for index in workload.updated])]

    def contestant(self, function: Callable[..., Any], **options: Any) -> Contestant:
        """`function(*operands, **options)` on each input set."""
        return [functools.partial(function, *operands, **options) for operands in self.inputs]

    def ours(self, **options: Any) -> Contestant:
        """Our operator, with more options such as `tuning=`."""
        return self.contestant(self.workload.run, **self._options, **options)

    def peers(self) -> Rivals:
        return {name: [self._leg(peer)] for name, peer in self.workload.peers.items()}

    def plain(self) -> Rivals:
        """Our own operator without this workload's features."""
        contests = [Contest(part, self._device) for part in self.workload.plain]
        legs = [Leg(contest, contest.ours(), contest.workload.tolerance) for contest in contests]
        return {PLAIN: legs} if legs else {}

    def error(self, contestant: Contestant, finish: Callable[[Any], Any] | None = None) -> float:
        """The workload's measure of error, on the first input set."""
        self._restore()
        reference = self._reference
        out = contestant[0]()
        error = self.workload.error(finish(out) if finish else out, reference)
        for tensor in tensors(out):  # the allocator hands this memory on, and nobody may inherit the answer
            (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).zero_()
        self._restore()
        return error

    def race(self, ours: Mapping[str, Contestant] | None = None, rivals: Rivals | None = None) -> dict[str, Entry]:
        """Checks and times our contestants beside the peers. One that fails gets a reason in place of a time."""
        ours = ours or {OURS: self.ours()}
        terms = self.workload.tolerance, self.workload.captured
        field = {name: [Leg(self, contestant, *terms)] for name, contestant in ours.items()}
        entries, replays = {}, {}
        for name, legs in {**field, **(self.peers() if rivals is None else rivals)}.items():
            entry = entries[name] = Entry()
            try:
                errors = [leg.contest.error(leg.contestant, leg.finish) for leg in legs]
                if wrong := [error for error, leg in zip(errors, legs, strict=True) if not error <= leg.tolerance]:
                    entry.failure = f"wrong result: relative error {wrong[0]:.2g}"
                    continue
                if len(legs) == 1 and self._device != "cpu":
                    entry.scratch_bytes = scratch_bytes(legs[0].contestant[0])
                entry.error, replays[name] = max(errors), [leg.timer() for leg in legs]
            except Exception as failure:  # each library has its own exception types
                if name not in ours and isinstance(failure, ModuleNotFoundError) and _is_absent(failure.name):
                    entry.absent = failure.name
                else:
                    entry.failure = describe(failure)
        for name, microseconds in timing.take_turns(replays).items():
            entries[name].microseconds = microseconds
        return entries

    def _leg(self, peer: Peer) -> Leg:
        """A peer that can't be set up fails when it is called, so that the others still race."""
        try:
            contest = self if peer.on in (None, self.workload) else Contest(peer.on or self.workload, self._device)
            contest._restore()
            sets = [peer.prepare(*each, **contest._options) if peer.prepare else each for each in contest.inputs]
        except Exception as failure:  # each library has its own exception types
            return Leg(self, [functools.partial(_raise, failure)], PEER_TOLERANCE)
        calls = [functools.partial(peer.call, *each) for each in sets]
        finish = functools.partial(peer.finish, **contest._options) if peer.finish else None
        return Leg(contest, calls, PEER_TOLERANCE, peer.captured, finish)

    def _restore(self) -> None:
        for tensor, original in self._originals:
            tensor.copy_(original)

    @functools.cached_property
    def _reference(self) -> Any:
        return self.workload.reference(self.inputs[0], self._options)


def _is_absent(module: str | None) -> bool:
    """A missing submodule is another matter: the package is there, in a version that we don't know."""
    return module is not None and "." not in module


def _raise(failure: Exception) -> NoReturn:
    raise failure


def race(workload: Workload, against_plain: bool, device: str) -> dict[str, Entry]:
    """One row of the benchmark."""
    contest = Contest(workload, device)
    return contest.race(rivals=contest.plain() if against_plain else None)


def scratch_bytes(call: Callable[[], Any]) -> int:
    """The most memory that a call asks PyTorch for, less its result. The library allocates none of its own."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    stats = torch.cuda.memory_stats()
    kept = stats["requested_bytes.all.current"] - before  # an operand that the call returns is no new memory
    result = min(kept, sum(tensor.nbytes for tensor in tensors(out)))
    return max(0, int(stats["requested_bytes.all.peak"] - before - result))
