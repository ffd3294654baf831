"""Seeded calls whose results were recorded on an H100.

Every module here is an operator, or whole models. Its `cases()` yields each name with a `call(name, device)`, which
returns a list of tensors. Its checksums are in tests/data/h100/MODULE.json. Attention and `gdn_prefill` have their
cases and checksums in the package, for `samebits check`.
"""

import importlib
import pkgutil
from pathlib import Path

import numpy as np
import torch

from samebits.check import Cpu, recorded
from samebits.check.gpu import Gpu

RECORDS = Path(__file__).parents[2] / "data" / "h100"
CASES = recorded.CASES | {
    module.name: dict(importlib.import_module(f"{__name__}.{module.name}").cases())
    for module in pkgutil.iter_modules(__path__)
}


def record_path(operator):
    return (recorded.RECORDS if operator in recorded.CASES else RECORDS) / f"{operator}.json"


def run(operator, name, device):
    """The bytes of the case's outputs."""
    if operator in recorded.CASES:
        return recorded.run(Cpu() if device == "cpu" else Gpu(0), operator, name)
    outputs = CASES[operator][name](name, device)
    return np.concatenate([output.cpu().reshape(-1).view(torch.uint8).numpy() for output in outputs])
