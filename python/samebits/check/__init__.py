"""The promises and the accuracy limits, as trials to run on this machine."""

from samebits.check import attention, gemm
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import Finding, Trial

__all__ = ["Backend", "Cpu", "Finding", "Trial", "trials"]


def trials(backend: Backend) -> list[Trial]:
    return [*gemm.trials(backend), *attention.trials(backend)]
