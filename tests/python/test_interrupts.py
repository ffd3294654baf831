"""A call on the CPU survives a fork, and Ctrl-C stops it."""

import pytest

from support import run_python


@pytest.mark.parametrize("before", ["import samebits; product()", "import torch; torch.ones(2**22).exp()"])
def test_a_forked_child_computes_after_its_parent_used_threads(before):
    script = f"""
import multiprocessing, numpy

def product():
    import samebits as sb
    x = numpy.ones((256, 64), "float16")
    return sb.runtime.info().cpu.threads, set(sb.gemm(x, x).flatten().tolist())

{before}
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(product).get(timeout=60))
"""
    assert run_python(script, OMP_NUM_THREADS=2) == "(2, {64.0})"


# Each of these would outlast `run_python`'s limit, and has only one or two tasks for its threads.
ENDLESS = {
    "gemm": "sb.gemm(ones(64, 2**30), ones(128, 2**30))",
    "attention": "sb.attention(ones(1, 128, 1, 256), ones(1, 2**28, 1, 256), ones(1, 2**28, 1, 256))",
    "gdn_decode": "sb.gdn_decode(*rows(2, 256), *[ones(1, T, 2)] * 2, numpy.zeros((1, 2, 256, 256), 'f'))",
}


@pytest.mark.parametrize("operator", ENDLESS)
def test_ctrl_c_stops_a_long_call(operator):
    script = f"""
import os, signal, threading, numpy, samebits as sb
signal.signal(signal.SIGINT, signal.default_int_handler)
T = 2**22
ones = lambda *shape: numpy.broadcast_to(numpy.float16(1), shape)
rows = lambda *shape: [numpy.broadcast_to(numpy.ones(shape, "float16"), (1, T, *shape))] * 3
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {ENDLESS[operator]}
except KeyboardInterrupt:
    print("stopped", sb.gemm(ones(1, 3), ones(1, 3)).item())
"""
    assert run_python(script, OMP_NUM_THREADS=2) == "stopped 3.0"
