"""Runs trials in a child process, so that a kernel that hangs or faults costs one trial and not the rest."""

import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal

import samebits as sb
from samebits.check.trial import Trial

Verdict = Literal["ok", "refused", "differs", "missed", "failed", "timed out"]
Trials = Callable[[], Sequence[Trial]]
"""Makes the trials, in the child. It can be pickled."""

STARTUP_SECONDS = 300  # importing PyTorch from a cold disk


@dataclass(frozen=True)
class Outcome:
    operator: str
    promise: str
    element: str
    verdict: Verdict
    detail: str

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("ok", "refused", "differs")


def run(trials: Trials, timeout: float) -> Iterator[Outcome]:
    """Each trial has `timeout` seconds. A GPU's error outlasts its call, so the trial after one gets a new child."""
    context = multiprocessing.get_context("spawn")
    done = 0
    while True:
        results, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(trials, done, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            names = _names(results)
            for name in names[done:]:
                verdict, detail = _result(results, timeout)
                done += 1
                yield Outcome(name[0], name[1], name[2], verdict, detail)
                if verdict in ("failed", "timed out"):
                    break
        finally:
            child.kill()
            child.join()
            results.close()
        if done == len(names):
            return


def _names(results: Connection) -> list[tuple[str, str, str]]:
    try:
        if results.poll(STARTUP_SECONDS):
            return list(results.recv())
    except EOFError:
        pass
    raise RuntimeError("the process that runs the trials did not start")


def _result(results: Connection, timeout: float) -> tuple[Verdict, str]:
    if not results.poll(timeout):
        return "timed out", f"no result after {timeout:g} s"
    try:
        verdict, detail = results.recv()
    except EOFError:
        return "failed", "the process died"
    return verdict, detail


def _serve(trials: Trials, first: int, results: Connection) -> None:
    every = trials()
    results.send([(trial.operator, trial.promise, trial.element) for trial in every])
    for trial in every[first:]:
        try:
            finding = trial.run()
            results.send(("ok" if finding.passed else "missed" if trial.required else "differs", finding.detail))
        except Exception as error:
            # What has no kernel for an architecture names it. A missing compiler, say, is a failure.
            refused = isinstance(error, sb.UnsupportedError) and re.search(r"\bsm_\d+", str(error))
            results.send(("refused" if refused else "failed", f"{type(error).__name__}: {error}"))
