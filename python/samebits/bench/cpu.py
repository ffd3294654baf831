"""The CPU back end's rate, for a machine with no GPU."""

import statistics
import time

from samebits.bench.report import CpuRow
from samebits.bench.workloads import Workload
from samebits.check.trial import encode, normal

CALLS = 5


def measure(workload: Workload) -> CpuRow:
    element, options = "E4M3" if workload.inputs[0].format else "BF16", workload.options("cpu")
    operands = [encode(normal(*each.shape, seed=seed), element) for seed, each in enumerate(workload.inputs)]

    def seconds() -> tuple[float, float]:
        """By the clock, and summed over all threads."""
        wall, cores = time.perf_counter(), time.process_time()
        workload.run(*operands, **options)
        return time.perf_counter() - wall, time.process_time() - cores

    wall, cores = map(statistics.median, zip(*(seconds() for _ in range(CALLS)), strict=True))
    return CpuRow(f"{workload.operator} {element} {workload.name}", wall * 1e6, workload.multiply_adds / cores / 1e9)
