"""LLM kernels that return the same bits every time.

Operators take PyTorch, NumPy, CuPy or JAX arrays, run on their device and current stream, and return the same kind.
"""

import importlib.util
from pathlib import Path

from samebits import _core, runtime
from samebits._core import UnsupportedError, numerics_version
from samebits._moe import moe
from samebits._operators import Activation, Tuning, attention, gemm, grouped_gemm
from samebits._quantized import Quantized, quantize
from samebits._recurrent import causal_conv1d, gdn_decode, gdn_prefill
from samebits._rows import activation, log_softmax, rms_norm, sample, softmax, top_k
from samebits._scan import scan

__all__ = [
    "Activation",
    "Quantized",
    "Tuning",
    "UnsupportedError",
    "activation",
    "attention",
    "causal_conv1d",
    "gdn_decode",
    "gdn_prefill",
    "gemm",
    "grouped_gemm",
    "log_softmax",
    "moe",
    "numerics_version",
    "quantize",
    "rms_norm",
    "runtime",
    "sample",
    "scan",
    "softmax",
    "top_k",
]
__version__ = _core.version


def _point_at_nvrtc_wheel() -> None:
    """NVIDIA's wheels share the namespace package `nvidia`, which the dynamic loader doesn't search."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        library = Path(root, "cu13", "lib", "libnvrtc.so.13")
        if library.exists():
            _core.set_nvrtc_hint(str(library.parent))
            return


_point_at_nvrtc_wheel()
