"""The promises and the accuracy limits, as trials to run on this machine."""

from samebits.check import attention, gdn, gemm, gemm_formats, moe, recorded, rows, scan
from samebits.check.backend import Backend, Cpu
from samebits.check.trial import Finding, Trial

__all__ = ["Backend", "Cpu", "Finding", "Trial", "trials"]

# Each has a `trials(backend)`.
_OPERATORS = (
    gemm,
    gemm_formats,
    moe,
    attention,
    rows,
    gdn,
    scan,
    recorded,
)


def trials(backend: Backend) -> list[Trial]:
    return [trial for operator in _OPERATORS for trial in operator.trials(backend)]
