"""What a call costs the host: a warm one in Python, and the compilation of a cold kernel."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch

import samebits as sb
from samebits.bench.report import HostCost, describe
from samebits.bench.workloads import GROUPS

CALLS = 200  # fewer than the driver queues before it makes the host wait
ROUNDS = 15

_COMPILE = """
import sys, time
from samebits import runtime
start = time.perf_counter()
runtime.compile(runtime.Kernel(*sys.argv[2:]), sys.argv[1])
print(time.perf_counter() - start)
"""


def warm_microseconds(call: Callable[[], object]) -> float:
    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) * 1e6 / CALLS

    call()
    return statistics.median(one_round() for _ in range(ROUNDS))


def cold_seconds(kernel: sb.runtime.Kernel, arch: str) -> float:
    """In a new process with an empty cache, so that loading NVRTC counts too."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _COMPILE, arch, *kernel]
        child = subprocess.run(command, env=os.environ | {"SAMEBITS_CACHE_DIR": cache}, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-300:])
    return float(child.stdout)


def costs(arch: str) -> Iterator[HostCost]:
    def filled(cost: HostCost, measure: Callable[[], float]) -> HostCost:
        try:
            cost.value = measure()
        except (ValueError, RuntimeError) as error:
            cost.failure = describe(error)
        return cost

    a, product = torch.randn(2, 128, 128, dtype=torch.bfloat16, device="cuda")
    q, attended = torch.randn(2, 1, 128, 1, 128, dtype=torch.bfloat16, device="cuda")
    calls: dict[str, Callable[[], object]] = {
        "gemm": lambda: sb.gemm(a, a),
        "gemm with out=": lambda: sb.gemm(a, a, out=product),
        "attention": lambda: sb.attention(q, q, q, causal=True),
        "attention with out=": lambda: sb.attention(q, q, q, causal=True, out=attended),
    }
    for name, call in calls.items():
        yield filled(HostCost(f"warm {name}", "µs", floor=12, goal=6), functools.partial(warm_microseconds, call))
    for group in GROUPS.values():
        kernel = group.rows[0].kernels[0]
        yield filled(
            HostCost(f"cold {kernel.name}", "s", floor=5, goal=2), functools.partial(cold_seconds, kernel, arch)
        )
