"""The promises and the accuracy limits, as trials to run on this machine."""

from samebits.check import attention, gdn, gemm, layers, moe, recorded, rows, scan
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import Finding, Trial

__all__ = ["Backend", "Cpu", "Finding", "Trial", "trials"]

_OPERATORS = gemm, moe, attention, rows, layers, gdn, scan, recorded  # each has a `trials(backend)`


def trials(backend: Backend) -> list[Trial]:
    every = (trial for operator in _OPERATORS for trial in operator.trials(backend))
    return [trial for trial in every if not (trial.promise.startswith("replayable") and isinstance(backend, Cpu))]
