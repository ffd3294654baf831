"""LLM kernels that return the same bits every time.

Operators take PyTorch, NumPy, CuPy or JAX arrays, run on their device and current stream, and return the same kind.
"""

import importlib.util
import sys
from pathlib import Path

from samebits import _core
from samebits import runtime as runtime
from samebits._core import UnsupportedError as UnsupportedError
from samebits._core import numerics_version as numerics_version
from samebits._frameworks import ArraySpec as ArraySpec
from samebits.ops.activation import activation as activation
from samebits.ops.activation import activation_backward as activation_backward
from samebits.ops.attention import attention as attention
from samebits.ops.attention import attention_backward as attention_backward
from samebits.ops.conv import causal_conv1d as causal_conv1d
from samebits.ops.conv import causal_conv1d_backward as causal_conv1d_backward
from samebits.ops.embedding import embedding as embedding
from samebits.ops.embedding import embedding_backward as embedding_backward
from samebits.ops.gdn import gdn_backward as gdn_backward
from samebits.ops.gdn import gdn_decode as gdn_decode
from samebits.ops.gdn import gdn_prefill as gdn_prefill
from samebits.ops.gemm import gemm as gemm
from samebits.ops.gemm import gemm_forward as gemm_forward
from samebits.ops.gemm import grouped_gemm as grouped_gemm
from samebits.ops.gemm import merged_gemm as merged_gemm
from samebits.ops.gemm import merged_gemm_forward as merged_gemm_forward
from samebits.ops.gemm_backward import grouped_gemm_weight_backward as grouped_gemm_weight_backward
from samebits.ops.mlp import mlp as mlp
from samebits.ops.moe import moe as moe
from samebits.ops.moe import moe_sum as moe_sum
from samebits.ops.moe_backward import moe_backward as moe_backward
from samebits.ops.moe_backward import moe_forward as moe_forward
from samebits.ops.moe_backward import moe_sum_backward as moe_sum_backward
from samebits.ops.options import Activation as Activation
from samebits.ops.options import Tuning as Tuning
from samebits.ops.quantize import Quantized as Quantized
from samebits.ops.quantize import quantize as quantize
from samebits.ops.rms_norm import rms_norm as rms_norm
from samebits.ops.rms_norm import rms_norm_backward as rms_norm_backward
from samebits.ops.rope import Rotary as Rotary
from samebits.ops.rope import rope as rope
from samebits.ops.rope import rope_backward as rope_backward
from samebits.ops.route import route as route
from samebits.ops.route import route_backward as route_backward
from samebits.ops.sample import sample as sample
from samebits.ops.scan import scan as scan
from samebits.ops.softmax import log_softmax as log_softmax
from samebits.ops.softmax import log_softmax_backward as log_softmax_backward
from samebits.ops.softmax import softmax as softmax
from samebits.ops.softmax import softmax_backward as softmax_backward
from samebits.ops.top_k import top_k as top_k
from samebits.runtime.planning import supports as supports

__version__ = _core.version

# A `Quantized`, `Activation` or `Tuning` that version 0.1.0 pickled names one of these as its module.
sys.modules["samebits._quantized"] = sys.modules["samebits._operators"] = sys.modules[__name__]


def _point_at_nvrtc_wheel() -> None:
    """NVIDIA's wheels share the namespace package `nvidia`, which the dynamic loader doesn't search."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        library = Path(root, "cu13", "lib", "libnvrtc.so.13")
        if library.exists():
            _core.set_nvrtc_hint(str(library.parent))
            return


_point_at_nvrtc_wheel()
