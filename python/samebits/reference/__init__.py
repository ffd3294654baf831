"""The operators as plain FP64 mathematics, for the tests, `samebits check` and `samebits bench`.

Each takes its operator's arguments as NumPy arrays or as PyTorch tensors, on any device and under autograd. None calls
a kernel, checks its arguments or writes to them.
"""

from samebits.reference._attention import attention, attention_backward, visible
from samebits.reference._gemm import gemm, grouped_gemm, grouped_gemm_weight_backward, merged_gemm, moe
from samebits.reference._quantize import BLOCK_LENGTHS, quantize, values
from samebits.reference._recurrent import causal_conv1d, gdn_decode, gdn_prefill
from samebits.reference._recurrent_backward import causal_conv1d_backward, gdn_backward
from samebits.reference._rope import frequencies, rope
from samebits.reference._rows import (
    activation,
    distribution,
    embedding,
    gate_and_up,
    log_softmax,
    rms_norm,
    route,
    softmax,
    top_k,
)
from samebits.reference._rows_backward import (
    activation_backward,
    embedding_backward,
    log_softmax_backward,
    rms_norm_backward,
    rope_backward,
    softmax_backward,
)
from samebits.reference._scan import scan

__all__ = [
    "BLOCK_LENGTHS", "activation", "activation_backward", "attention", "attention_backward", "causal_conv1d",
    "distribution", "embedding", "embedding_backward", "frequencies", "gate_and_up", "gdn_decode", "gdn_prefill",
    "gemm", "grouped_gemm", "grouped_gemm_weight_backward", "log_softmax", "log_softmax_backward", "merged_gemm", "moe",
    "quantize", "rms_norm", "rms_norm_backward", "rope", "rope_backward", "route", "scan", "softmax",
    "softmax_backward", "top_k", "values", "visible",
]  # fmt: skip
__all__ += ["causal_conv1d_backward", "gdn_backward"]
