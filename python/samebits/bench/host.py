"""What a call costs the host: a warm one in Python, and the compilation of a cold kernel."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import samebits as sb

CALLS = 200  # fewer than the driver queues before it makes the host wait
ROUNDS = 15

# The shape of the operands and the result, and the call
WARM_CALLS: dict[str, tuple[tuple[int, ...], Callable[[torch.Tensor, torch.Tensor], object]]] = {
    "gemm": ((128, 128), lambda x, out: sb.gemm(x, x)),
    "gemm with out=": ((128, 128), lambda x, out: sb.gemm(x, x, out=out)),
    "attention": ((1, 128, 1, 128), lambda x, out: sb.attention(x, x, x, causal=True)),
    "attention with out=": ((1, 128, 1, 128), lambda x, out: sb.attention(x, x, x, causal=True, out=out)),
    "rms_norm": ((128, 128), lambda x, out: sb.rms_norm(x)),
    "scan": ((128, 128), lambda x, out: sb.scan(x)),
}

_COMPILE = """
import sys, time
from samebits import runtime
start = time.perf_counter()
runtime.compile(runtime.Kernel(*sys.argv[2:]), sys.argv[1])
print(time.perf_counter() - start)
"""


def warm_microseconds(name: str, device: str) -> float:
    shape, function = WARM_CALLS[name]
    x, out = torch.randn(2, *shape, dtype=torch.bfloat16, device=device)

    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(x, out)
        return (time.perf_counter() - start) * 1e6 / CALLS

    function(x, out)
    return statistics.median(one_round() for _ in range(ROUNDS))


def cold_seconds(kernel: sb.runtime.Kernel, arch: str) -> float:
    """In a new process with an empty cache, so that loading NVRTC counts too."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _COMPILE, arch, *kernel]
        child = subprocess.run(command, env=os.environ | {"SAMEBITS_CACHE_DIR": cache}, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(child.stderr[-300:])
    return float(child.stdout)
