"""The CPU back end's rate, for a machine with no GPU."""

import statistics
import time

from samebits.bench.report import CpuRow
from samebits.bench.workloads import Workload

CALLS = 5


def measure(workload: Workload) -> CpuRow:
    label, call = workload.on_cpu()

    def seconds() -> tuple[float, float]:
        """By the clock, and summed over all threads."""
        wall, cores = time.perf_counter(), time.process_time()
        call()
        return time.perf_counter() - wall, time.process_time() - cores

    wall, cores = map(statistics.median, zip(*(seconds() for _ in range(CALLS)), strict=True))
    return CpuRow(label, wall * 1e6, workload.multiply_adds / cores / 1e9)
