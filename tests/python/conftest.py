"""The `device` fixture, Hypothesis's profile, and an environment that is set before anything reads it."""

import atexit
import os
import shutil
import tempfile

os.environ.setdefault("SAMEBITS_BOUNDED_WAITS", "1")  # a kernel that would hang traps instead
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "SAMEBITS_CACHE_DIR" not in os.environ:  # xdist's workers inherit it, and so share their compiles
    os.environ["SAMEBITS_CACHE_DIR"] = tempfile.mkdtemp(prefix="samebits-")
    atexit.register(shutil.rmtree, os.environ["SAMEBITS_CACHE_DIR"], ignore_errors=True)
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // int(workers))))

import pytest
import torch
from hypothesis import HealthCheck, settings

import emulation
import samebits as sb

pytest.register_assert_rewrite("support", "attention_support", "gemm_support")

# A first call may compile a kernel, so no example is timed. `device` is only a name, which all examples can share.
settings.register_profile(
    "samebits",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("samebits")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def why_no_gpu():
    if emulation.active():
        return "needs a real GPU"
    gpus = sb.runtime.info().driver.gpus
    if not gpus:
        return "needs a GPU, and there is none"
    if not gpus[0].supported:
        return f"needs a supported GPU: {gpus[0].error}"
    return None if torch.cuda.is_available() else "needs a PyTorch that can use the GPU"


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _settle_gpu(request):
    """Blames a fault on the test that launched it, and leaves the memory to the other workers."""
    yield
    if request.node.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 2**30:
            torch.cuda.empty_cache()
