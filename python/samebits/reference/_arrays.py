"""NumPy and PyTorch share most names, and `axis=` and `keepdims=`. This module holds the few differences."""

import math
import sys
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of the FP8 types)
import numpy as np

Array: TypeAlias = Any


def namespace(x: Array) -> Any:
    """Whoever holds a tensor has imported PyTorch."""
    return np if isinstance(x, np.ndarray | np.generic) else sys.modules["torch"]


def cast(x: Array, dtype: str) -> Array:
    return x.astype(dtype) if namespace(x) is np else x.to(getattr(namespace(x), dtype))


def view(x: Array, dtype: str) -> Array:
    return x.view(dtype if namespace(x) is np else getattr(namespace(x), dtype))


def gather(x: Array, index: Array) -> Array:
    return np.take_along_axis(x, index, -1) if namespace(x) is np else x.gather(-1, index)


def erfc(x: Array) -> Array:
    return np.vectorize(math.erfc, "d")(x) if namespace(x) is np else x.erfc()
