"""The peer of work that is bound by memory: a kernel that only reads and writes as many bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.bench.lazy import torch
from samebits.bench.operands import Input
from samebits.bench.workloads.base import Peer, Workload

COPY = "copy"


def copy_peer(moved_bytes: int, *, in_place: bool = False) -> Peer:
    """Reads half of `moved_bytes` and writes half: to a new tensor, or back to where they came from."""
    work = _Copy(math.ceil(moved_bytes / 8), in_place)
    return Peer(work.run, on=work)


@dataclass(frozen=True)
class _Copy(Workload):
    """It negates FP32 items on the way. In a graph `copy_` becomes a memcpy node, which is slower than a kernel."""

    items: int
    in_place: bool

    @property
    def name(self) -> str:
        return COPY

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input((self.items,), element="float32"),)

    @property
    def updated(self) -> tuple[int, ...]:
        return (0,) if self.in_place else ()

    def run(self, *operands: Any, **options: Any) -> torch.Tensor:
        (x,) = operands
        return torch.neg(x, out=x if self.in_place else None)

    def reference(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return 0 - operands[0]

    def error(self, out: Any, reference: Any) -> float:
        return 0.0 if torch.equal(out, reference) else math.inf
