"""One workload on a GPU: its inputs, its contestants, and a race in which only right answers get a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import samebits as sb
from samebits.bench import peers, timing
from samebits.bench.operands import attention_options, attention_reference, random_operand, values
from samebits.bench.report import Entry, describe
from samebits.bench.timing import Contestant
from samebits.bench.workloads import OURS, PLAIN, Attention, Gemm, Workload

INPUT_BYTES = 256 << 20  # over all sets: five times an H100's L2
PEER_TOLERANCE = 0.25  # a peer is not held to our accuracy, but it must compute the same thing


class Leg(NamedTuple):
    """A contestant, with the contest whose inputs it runs on and the error that it is allowed."""

    contest: "Contest"
    contestant: Contestant
    tolerance: float


Rivals = Mapping[str, Sequence[Leg]]
"""A rival's time is the sum over its legs."""


class Contest:
    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        self.workload, self._device = workload, device
        set_bytes = sum(each.bytes for each in workload.inputs)
        sets = min(math.ceil(INPUT_BYTES / set_bytes), 64 if isinstance(workload, Gemm) else 16)
        generator = torch.Generator(device).manual_seed(0)
        self.inputs = [[random_operand(each, generator) for each in workload.inputs] for _ in range(sets)]
        self._options = attention_options(workload, device) if isinstance(workload, Attention) else {}

    def contestant(self, function: Callable[..., Any], **options: Any) -> Contestant:
        """`function(*operands, **options)` on each input set."""
        return [functools.partial(function, *operands, **options) for operands in self.inputs]

    def ours(self, **options: Any) -> Contestant:
        """Our operator, with more options such as `tuning=`."""
        return self.contestant(sb.gemm if isinstance(self.workload, Gemm) else sb.attention, **self._options, **options)

    def peers(self) -> Rivals:
        """cuBLAS, or cuDNN on the dense form of the shape. Decoding has only BF16 cuDNN for a peer.

        Block-scaled GEMM has no peer here: it is held to DeepGEMM's recorded times.
        """
        work = self.workload
        if isinstance(work, Gemm):
            cublas = self.contestant(peers.cublas_fp8 if work.fp8 else peers.cublas_bf16)
            return {} if work.blocks else {"cuBLAS": [Leg(self, cublas, PEER_TOLERANCE)]}
        if len(work.requests) > 1:
            return {}
        name, dense = ("cuDNN BF16", replace(work.dense, formats="BF16")) if work.decodes else ("cuDNN", work.dense)
        contest = self if dense == work else Contest(dense, self._device)
        cudnn = contest.contestant(peers.cudnn_fp8 if dense.fp8 else peers.cudnn_bf16, causal=work.causal)
        return {name: [Leg(contest, cudnn, PEER_TOLERANCE)]}

    def plain(self) -> Rivals:
        """Our own attention without this workload's features."""
        assert isinstance(self.workload, Attention)
        contests = [Contest(part, self._device) for part in self.workload.plain]
        return {PLAIN: [Leg(contest, contest.ours(), contest._tolerance) for contest in contests]}

    def error(self, contestant: Contestant) -> float:
        """The worst token's relative error against FP64. A norm over the whole output would hide one bad tile."""
        tokens, reference = self._reference
        out = contestant[0]()
        distance = (out.double().reshape(-1, reference.shape[1])[tokens] - reference).norm(dim=1)
        out.zero_()  # the allocator hands this memory to the next contestant, which must not inherit the answer
        return float((distance / reference.norm(dim=1)).max())

    def race(self, ours: Mapping[str, Contestant] | None = None, rivals: Rivals | None = None) -> dict[str, Entry]:
        """Checks and times our contestants beside the peers. One that fails gets a reason in place of a time."""
        ours = ours or {OURS: self.ours()}
        field = {name: [Leg(self, contestant, self._tolerance)] for name, contestant in ours.items()}
        entries, replays = {}, {}
        for name, legs in {**field, **(self.peers() if rivals is None else rivals)}.items():
            entry = entries[name] = Entry()
            try:
                errors = [leg.contest.error(leg.contestant) for leg in legs]
                if wrong := [error for error, leg in zip(errors, legs, strict=True) if not error <= leg.tolerance]:
                    entry.failure = f"wrong result: relative error {wrong[0]:.2g}"
                    continue
                if name in ours and self._device != "cpu":
                    entry.scratch_bytes = scratch_bytes(ours[name][0])
                entry.error, replays[name] = max(errors), [timing.capture(leg.contestant) for leg in legs]
            except Exception as failure:  # each library has its own exception types
                entry.failure = describe(failure)
        for name, microseconds in timing.take_turns(replays).items():
            entries[name].microseconds = microseconds
        return entries

    @property
    def _tolerance(self) -> float:
        """About twice the accuracy limits, which are stated for a whole output and not for its worst token."""
        return 6e-2 if isinstance(self.workload, Attention) and self.workload.inputs[0].format else 1e-2

    @functools.cached_property
    def _reference(self) -> tuple[torch.Tensor | slice, torch.Tensor]:
        """Which tokens are checked, and the first input set's result for them, one token a row."""
        if isinstance(self.workload, Gemm):
            a, b = map(values, self.inputs[0])
            return slice(None), torch.matmul(a, b.T)
        return attention_reference(self.workload, self.inputs[0], self._options.get("page_table"))


def race(workload: Workload, against_plain: bool, device: str) -> dict[str, Entry]:
    """One row of the benchmark."""
    contest = Contest(workload, device)
    return contest.race(rivals=contest.plain() if against_plain else None)


def scratch_bytes(call: Callable[[], torch.Tensor]) -> int:
    """The most memory that a call asks PyTorch for, less its result. The library allocates none of its own."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return max(0, int(peak - before - out.nbytes))
