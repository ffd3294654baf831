"""The CPU back end's rate, for a machine with no GPU."""

import importlib.util
import statistics
import time
from collections.abc import Sequence
from typing import Any

from samebits.bench.lazy import torch
from samebits.bench.report import CpuRow
from samebits.bench.workloads import Workload
from samebits.bench.workloads.models import Score
from samebits.check.trial import encode, normal

CALLS, ENOUGH_SECONDS = 5, 3


def can_measure(workload: Workload) -> bool:
    return not isinstance(workload, Score) or all(map(importlib.util.find_spec, ("torch", "transformers")))


def measure(workload: Workload) -> CpuRow:
    if isinstance(workload, Score):
        wall, cores = _seconds(workload, workload.operands(torch.Generator().manual_seed(0)))
        return CpuRow(workload.name, wall * 1e6, workload.multiply_adds / cores / 1e9, workload.tokens / cores)
    element = "E4M3" if workload.inputs[0].format else "BF16"
    operands = [encode(normal(*each.shape, seed=seed), element) for seed, each in enumerate(workload.inputs)]
    wall, cores = _seconds(workload, operands)
    return CpuRow(f"{workload.operator} {element} {workload.name}", wall * 1e6, workload.multiply_adds / cores / 1e9)


def _seconds(workload: Workload, operands: Sequence[Any]) -> tuple[float, float]:
    """A call's median time by the clock, and summed over all threads."""
    options = workload.options("cpu")
    walls: list[float] = []
    cores = []
    while len(walls) < CALLS and sum(walls) < ENOUGH_SECONDS:
        wall, core = time.perf_counter(), time.process_time()
        workload.run(*operands, **options)
        walls.append(time.perf_counter() - wall)
        cores.append(time.process_time() - core)
    return statistics.median(walls), statistics.median(cores)
