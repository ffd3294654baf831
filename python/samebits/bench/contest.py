"""One workload on a GPU: its inputs, its contestants, and a race in which only right answers get a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

import samebits as sb
from samebits.bench import peers, timing
from samebits.bench.report import Entry, describe
from samebits.bench.timing import Contestant
from samebits.bench.workloads import OURS, Gemm, Workload

INPUT_BYTES = 256 << 20  # over all sets: five times an H100's L2
PEER_TOLERANCE = 0.25  # a peer is not held to our accuracy, but it must compute the same thing


class Contest:
    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        self.workload = workload
        set_bytes = sum(map(math.prod, workload.input_shapes)) * (1 if workload.fp8 else 2)
        sets = min(math.ceil(INPUT_BYTES / set_bytes), 64 if isinstance(workload, Gemm) else 16)
        generator = torch.Generator(device).manual_seed(0)
        self.inputs = [
            [_random_operand(shape, workload.fp8, generator) for shape in workload.input_shapes] for _ in range(sets)
        ]

    def contestant(self, function: Callable[..., Any], **options: Any) -> Contestant:
        """`function(*operands, **options)` on each input set."""
        return [functools.partial(function, *operands, **options) for operands in self.inputs]

    def ours(self, **options: Any) -> Contestant:
        """Our operator, with more options such as `tuning=`."""
        if isinstance(self.workload, Gemm):
            return self.contestant(sb.gemm, **options)
        return self.contestant(sb.attention, causal=self.workload.causal, **options)

    @property
    def peers(self) -> dict[str, Contestant]:
        work = self.workload
        if isinstance(work, Gemm):
            return {"cuBLAS": self.contestant(peers.cublas_fp8 if work.fp8 else peers.cublas_bf16)}
        return {"cuDNN": self.contestant(peers.cudnn_fp8 if work.fp8 else peers.cudnn_bf16, causal=work.causal)}

    def error(self, contestant: Contestant) -> float:
        """The worst token's relative error against FP64. A norm over the whole output would hide one bad tile."""
        out = contestant[0]()
        distance = (out.double().reshape(self._reference.shape) - self._reference).norm(dim=1)
        out.zero_()  # the allocator hands this memory to the next contestant, which must not inherit the answer
        return float((distance / self._reference.norm(dim=1)).max())

    def race(self, ours: Mapping[str, Contestant] | None = None) -> dict[str, Entry]:
        """Checks and times our contestants beside the peers. One that fails gets a reason in place of a time."""
        ours = ours or {OURS: self.ours()}
        # About twice the accuracy limits, which are stated for a whole output and not for its worst token.
        tolerance = 6e-2 if self.workload.fp8 and not isinstance(self.workload, Gemm) else 1e-2
        entries, replays = {}, {}
        for name, contestant in {**ours, **self.peers}.items():
            entry = entries[name] = Entry()
            try:
                error = self.error(contestant)
                if error <= (tolerance if name in ours else PEER_TOLERANCE):
                    entry.error, replays[name] = error, timing.capture(contestant)
                else:
                    entry.failure = f"wrong result: relative error {error:.2g}"
            except Exception as failure:  # each library has its own exception types
                entry.failure = describe(failure)
        for name, microseconds in timing.take_turns(replays).items():
            entries[name].microseconds = microseconds
        return entries

    @functools.cached_property
    def _reference(self) -> torch.Tensor:
        """The first input set's result, one token a row."""
        operands = [x.data.double() * x.scale if self.workload.fp8 else x.double() for x in self.inputs[0]]
        if isinstance(self.workload, Gemm):
            return torch.matmul(operands[0], operands[1].T)
        return _attention(*operands, causal=self.workload.causal).flatten(2).flatten(0, 1)


def _random_operand(shape: tuple[int, ...], fp8: bool, generator: torch.Generator) -> Any:
    x = torch.randn(shape, generator=generator, device=generator.device)
    if not fp8:
        return x.bfloat16()
    scale = x.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return sb.Quantized((x / scale).to(torch.float8_e4m3fn), scale, "fp8_tensor")


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> torch.Tensor:
    """One head at a time, since the logits of all heads don't fit in memory."""
    _, length, heads, dim = q.shape
    future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    out = torch.empty_like(q)
    for head in range(heads):
        kv_head = head * k.shape[2] // heads
        logits = (q[:, :, head] * dim**-0.5) @ k[:, :, kv_head].mT
        if causal:
            logits.masked_fill_(future, -math.inf)
        out[:, :, head] = logits.softmax(-1) @ v[:, :, kv_head]
    return out
