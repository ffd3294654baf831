"""Compiles many kernels at once, for every command that needs them ahead of time."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from samebits import runtime
from samebits.cli.terminal import track


def compile_all(
    kernels: Iterable[runtime.Kernel], code: str | None = None
) -> dict[runtime.Kernel, runtime.CompiledKernel]:
    """`code` is `runtime.target().code` by default."""
    code = code or runtime.target().code
    unique = list(dict.fromkeys(kernels))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        results = pool.map(lambda kernel: runtime.compile(kernel, code), unique)
        return dict(zip(unique, track(results, "Compiling kernels", len(unique)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all the rest
