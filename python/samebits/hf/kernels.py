"""The kernels that a patched model runs."""

from torch import nn
from transformers import PreTrainedModel

from samebits import runtime
from samebits.hf.support import IMPLEMENTATION, attention_layers, check_model, head_dim


def model_kernels(model: PreTrainedModel) -> list[runtime.Kernel]:
    """Every kernel that the model may need once patched, at any batch size and length. Its weights are not read."""
    if model.config._attn_implementation != IMPLEMENTATION:
        check_model(model)
    dtype = str(model.dtype).removeprefix("torch.")
    kernels = []  # asked for two rows each: a single one counts as aligned whatever its length
    for n, k in {tuple(module.weight.shape) for module in model.modules() if isinstance(module, nn.Linear)}:
        kernels += runtime.gemm_kernels((2, k), (n, k), dtype)
    for dim in {head_dim(layer) for _, layer in attention_layers(model)}:
        shape = 1, 2, 1, dim
        kernels += runtime.attention_kernels(shape, shape, shape, dtype)
    return sorted(set(kernels))
