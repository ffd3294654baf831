"""The CPU back end's rate, for a machine with no GPU."""

import functools
import statistics
import time

import samebits as sb
from samebits.bench.report import CpuRow
from samebits.bench.workloads import Gemm, Workload
from samebits.check.trial import encode, normal

CALLS = 5


def measure(workload: Workload) -> CpuRow:
    element = "E4M3" if workload.fp8 else "BF16"
    operands = [encode(normal(*each.shape, seed=seed), element) for seed, each in enumerate(workload.inputs)]
    if isinstance(workload, Gemm):
        call = functools.partial(sb.gemm, *operands)
    else:
        call = functools.partial(sb.attention, *operands, causal=workload.causal)

    def seconds() -> tuple[float, float]:
        """By the clock, and summed over all threads."""
        wall, cores = time.perf_counter(), time.process_time()
        call()
        return time.perf_counter() - wall, time.process_time() - cores

    wall, cores = map(statistics.median, zip(*(seconds() for _ in range(CALLS)), strict=True))
    return CpuRow(f"{call.func.__name__} {element} {workload.name}", wall * 1e6, workload.multiply_adds / cores / 1e9)
