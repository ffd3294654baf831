"""Device time of a call, from CUDA-graph replays."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

REPLAYS = 7
REPLAY_MICROSECONDS = 5000
PAUSE_SECONDS = 0.02  # sustained load lowers the clocks, which would punish whoever runs second

Contestant = Sequence[Callable[[], Any]]
"""The same work on each of several input sets. Calls rotate through them, so that L2 is cold."""


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Replay:
    """A graph of `calls` calls."""

    def __init__(self, contestant: Contestant, calls: int) -> None:
        self._calls = calls
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            contestant[0]()  # compilation, and a library's set-up for a new stream, can't be captured
            with torch.cuda.graph(self._graph, stream=stream):
                for call in range(calls):
                    contestant[call % len(contestant)]()
        self.microseconds()  # the first replay uploads the graph

    def microseconds(self) -> float:
        """Replays the graph, and returns the time of one call."""
        return _microseconds(self._graph.replay) / self._calls


class Eager:
    """Single calls, for a contestant that can't be captured. The device's waits for the host count."""

    def __init__(self, contestant: Contestant) -> None:
        self._calls = itertools.cycle(contestant)

    def microseconds(self) -> float:
        return _microseconds(next(self._calls))


def _microseconds(work: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def capture(contestant: Contestant) -> Replay:
    """A graph that runs for about REPLAY_MICROSECONDS."""
    estimate = Replay(contestant, len(contestant)).microseconds()
    return Replay(contestant, max(1, round(REPLAY_MICROSECONDS / estimate)))


def take_turns(replays: Mapping[str, Sequence[Replay | Eager]]) -> dict[str, float]:
    """Each contestant's median microseconds a call, summed over its graphs."""
    samples: dict[Replay | Eager, list[float]] = {replay: [] for own in replays.values() for replay in own}
    for _ in range(REPLAYS):
        for replay, times in samples.items():
            time.sleep(PAUSE_SECONDS)
            times.append(replay.microseconds())
    return {name: sum(statistics.median(samples[replay]) for replay in own) for name, own in replays.items()}


def measure(contestants: Mapping[str, Contestant]) -> dict[str, float]:
    """Each contestant's microseconds a call. `Contest.race` also checks their results."""
    return take_turns({name: [capture(contestant)] for name, contestant in contestants.items()})
