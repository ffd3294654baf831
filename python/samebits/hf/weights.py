"""A module's weight matrices as operands, plain or quantized.

A quantized matrix NAME keeps its elements in the parameter NAME, and its scales in NAME_scale_inv, as transformers' FP8
modules do. So it follows the model from one device to another.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

import samebits as sb

FP8_MODULES = "transformers.integrations.finegrained_fp8"
_FORMAT = "_samebits_format"

# The activations' format under each format of weights. No scale spans two tokens. Hopper multiplies the block formats
# in 16 bits, so quantizing their activations would only lose accuracy.
ACTIVATION_FORMATS = {
    "fp8_tensor": "fp8_row",
    "fp8_row": "fp8_row",
    "fp8_1x128": "fp8_1x128",
    "fp8_128x128": "fp8_1x128",
    "mxfp8": None,
    "mxfp4": None,
    "nvfp4": None,
}


class Types(NamedTuple):
    """A product's operands as the runtime's queries name them, and the kernels that quantize its activations."""

    x_dtype: str
    x_format: str | None
    w_dtype: str
    kernels: list[sb.runtime.Kernel]


def types(dtype: str, format: str | None) -> Types:
    if format and (x_format := ACTIVATION_FORMATS[format]):
        return Types("float8_e4m3fn", x_format, "float8_e4m3fn", sb.runtime.quantize_kernels(dtype, format=x_format))
    return Types(dtype, None, "float8_e4m3fn" if format else dtype, [])


def names(module: nn.Module) -> tuple[str, ...]:
    return ("gate_up_proj", "down_proj") if "down_proj" in module._parameters else ("weight",)


def format_of(module: nn.Module) -> str | None:
    if format := vars(module).get(_FORMAT):
        return str(format)
    # Of transformers' FP8 modules, a checkpoint may leave some in 16 bits.
    return "fp8_128x128" if "block_size" in vars(module) and getattr(module, names(module)[0]).itemsize == 1 else None


def is_transposed(module: nn.Module) -> bool:
    """Whether its 16-bit matrices are stored as `[E, K, N]`."""
    return bool(vars(module).get("is_transposed"))


def operand(module: nn.Module, name: str) -> Any:
    """`[..., N, K]`, with no copy."""
    data, format = getattr(module, name), format_of(module)
    if format is None:
        return data.mT if is_transposed(module) else data
    scale = getattr(module, f"{name}_scale_inv")
    if format == "fp8_128x128":
        scale = scale.float()  # some checkpoints store them in BF16
    if data.ndim == 4:
        data = data.flatten(-2)  # gpt-oss's checkpoints give each block an axis
    return sb.Quantized(data, scale, format, global_scale=module._parameters.get(f"{name}_global_scale"))


def partner(x: torch.Tensor, weight: torch.Tensor | sb.Quantized) -> torch.Tensor | sb.Quantized:
    """The activations that multiply this weight."""
    format = ACTIVATION_FORMATS[weight.format] if isinstance(weight, sb.Quantized) else None
    return sb.quantize(x, format) if format else x


def store(module: nn.Module, matrices: dict[str, sb.Quantized]) -> None:
    """Puts these in the place of the module's 16-bit matrices."""
    for name, matrix in matrices.items():
        for suffix, tensor in ("", matrix.data), ("_scale_inv", matrix.scale), ("_global_scale", matrix.global_scale):
            if tensor is not None:
                setattr(module, name + suffix, nn.Parameter(tensor, requires_grad=False))
        setattr(module, _FORMAT, matrix.format)


@torch.no_grad()
def quantize(module: nn.Module, format: str) -> None:
    store(module, {name: sb.quantize(operand(module, name).contiguous(), format) for name in names(module)})


def dequantize(module: nn.Module, dtype: torch.dtype) -> None:
    """Undoes `store`, but for the rounding."""
    if _FORMAT not in vars(module):
        return
    for name in names(module):
        values = operand(module, name).dequantize(out_dtype=dtype)
        setattr(module, name, nn.Parameter(values.mT.contiguous() if is_transposed(module) else values))
        for suffix in "_scale_inv", "_global_scale":
            module._parameters.pop(name + suffix, None)
    delattr(module, _FORMAT)
