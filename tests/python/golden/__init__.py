"""Seeded calls whose results were recorded on an H100.

Every module here is an operator. Its `cases()` yields each name with a `call(name, device)`, which returns a list of
tensors. Its checksums are in tests/data/h100/OPERATOR.json.
"""

import hashlib
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import torch

RECORDS = Path(__file__).parents[2] / "data" / "h100"
CASES = {
    module.name: dict(importlib.import_module(f"{__name__}.{module.name}").cases())
    for module in pkgutil.iter_modules(__path__)
}


def run(operator, name, device):
    """The bytes of the case's outputs."""
    outputs = CASES[operator][name](name, device)
    return np.concatenate([output.cpu().reshape(-1).view(torch.uint8).numpy() for output in outputs])


def checksum(raw):
    return hashlib.sha256(raw.tobytes()).hexdigest()[:16]
