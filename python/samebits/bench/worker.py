"""A process that does the benchmark's GPU work.

A fault leaves a process's GPU unusable, and a kernel that hangs can't be stopped from inside. Here either costs
one job: the next gets a new process.
"""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from samebits.bench.report import describe

Result = TypeVar("Result")


class WorkerError(RuntimeError):
    """A job raised an exception, left the GPU unusable, ended its process or ran out of time."""


class Worker:
    def __init__(self, device: str, job_seconds: float = 60) -> None:
        self._device, self._job_seconds = device, job_seconds
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def run(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """`job(*arguments, device)`. The job is a module's function, and its arguments and result can be pickled."""
        _, pipe = self._child = self._child or self._start()
        result: Result
        try:
            pipe.send((job, arguments))
            if pipe.poll(self._job_seconds):
                result, failure, usable = pipe.recv()
            else:
                failure, usable = f"no result after {self._job_seconds:g} s", False
        except (EOFError, OSError):
            failure, usable = "its process ended", False
        if not usable:
            self._stop()
        if failure:
            raise WorkerError(failure)
        return result

    def _start(self) -> tuple[BaseProcess, Connection]:
        # The fork server imports PyTorch once and never touches the GPU, so a new process starts at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._device), daemon=True)
        with theirs:
            process.start()
        return process, ours

    def _stop(self) -> None:
        if self._child:
            process, pipe = self._child
            process.kill()
            process.join()
            pipe.close()
            self._child = None


def _serve(pipe: Connection, device: str) -> None:
    import torch

    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    while True:
        job, arguments = pipe.recv()
        result, failure, usable = None, None, True
        try:
            result = job(*arguments, device)
        except Exception as error:  # each library has its own exception types
            failure = describe(error)
        try:
            if on_gpu:
                torch.cuda.synchronize()
        except RuntimeError as error:  # a job that caught the fault has already said whose it was
            failure, usable = failure or (describe(error) if result is None else None), False
        pipe.send((result, failure, usable))
