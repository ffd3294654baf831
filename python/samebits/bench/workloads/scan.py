"""Inclusive sums, beside CUB, PyTorch and a copy."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits import runtime
from samebits.bench import nvcc
from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Group, Peer, Subset, Target, Workload
from samebits.bench.workloads.copy import COPY, copy_peer


@dataclass(frozen=True)
class Scan(Workload):
    """Along the last axis, in segments of random lengths if they have a mean."""

    shape: tuple[int, ...]
    element: str = "float32"
    segment_mean: int | None = None
    operator = "scan"

    @property
    def name(self) -> str:
        size = "x".join(map(str, self.shape)) if len(self.shape) > 1 else f"2^{self.shape[0].bit_length() - 1}"
        segments = f" in segments of {self.segment_mean}" if self.segment_mean else ""
        return f"{self.element.replace('float', 'FP')} {size}{segments}"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input(self.shape, element=self.element),)

    @property
    def moved_bytes(self) -> int:
        """Without the offsets."""
        return 2 * self.input_bytes

    @property
    def kernels(self) -> list[runtime.Kernel]:
        return runtime.scan_kernels(self.element, offsets=self.segment_mean is not None)

    def options(self, device: str) -> dict[str, Any]:
        if self.segment_mean is None:
            return {}
        length, generator = self.shape[-1], torch.Generator(device).manual_seed(0)
        cuts = torch.randint(length, (length // self.segment_mean + 1,), generator=generator, device=device)
        cuts[0], cuts[-1] = 0, length
        return {"offsets": cuts.sort().values.int()}

    def error(self, out: Any, reference: Any) -> float:
        """The worst element, against the largest. A norm would hide one lost carry among a billion sums."""
        parts = zip(out.flatten().split(1 << 26), reference.flatten().split(1 << 26), strict=True)
        worst, largest = torch.tensor([((x - y).abs().max(), y.abs().max()) for x, y in parts]).amax(0)
        return float(worst / largest)

    @property
    def tolerance(self) -> float:
        return 4e-6 if self.element == "float32" else 1e-11  # the reference is itself only FP64

    @property
    def peers(self) -> Mapping[str, Peer]:
        peers = {COPY: copy_peer(self.moved_bytes)}
        if self.segment_mean is None:
            peers["PyTorch"] = Peer(functools.partial(torch.cumsum, dim=-1))
            if len(self.shape) == 1:
                peers["CUB"] = Peer(cub_sum)
        return peers


@functools.cache
def _cub() -> ctypes.CDLL:
    return nvcc.load(Path(nvcc.__file__).with_name("cub.cu"), "-O3", "-arch=native")


def cub_sum(x: torch.Tensor) -> torch.Tensor:
    """The CUB that comes with nvcc."""
    function = _cub()[f"sum_{str(x.dtype).removeprefix('torch.')}"]
    out, size = torch.empty_like(x), ctypes.c_size_t()

    def call(workspace: int | None) -> None:
        pointers = map(ctypes.c_void_p, (workspace, ctypes.addressof(size), x.data_ptr(), out.data_ptr()))
        if status := function(*pointers, len(x), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
            raise RuntimeError(f"CUB failed with CUDA error {status}")

    call(None)
    call(torch.empty(size.value, dtype=torch.uint8, device=x.device).data_ptr())
    return out


_VECTORS = (*(Scan((2**power,)) for power in (16, 20, 24, 28, 30)), Scan((2**28,), "float64"))

GROUPS = {
    "scan": Group(
        "Scan of one vector",
        _VECTORS,
        Target(1.0, ("CUB",)),
        subsets={"2^24 items or more": Subset(_VECTORS[2:], goal=Target(0.95, (COPY,)))},
        memory_bound=True,
    ),
    "scan-rows": Group(
        "Scan of rows",
        (Scan((64, 151936)), Scan((256, 151936)), Scan((65536, 512))),
        Target(0.7, (COPY,)),
        Target(0.9, (COPY,)),
        memory_bound=True,
    ),
    "scan-segments": Group(
        "Scan of segments",
        (Scan((2**26,), segment_mean=32), Scan((2**26,), segment_mean=5000)),
        Target(0.5, (COPY,)),
        Target(0.8, (COPY,)),
        memory_bound=True,
    ),
}
