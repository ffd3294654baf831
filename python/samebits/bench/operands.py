"""Random operands, their values in FP64, and a result's distance from a reference."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import samebits as sb
from samebits.bench.lazy import torch

_BITS = {
    "bfloat16": 16,
    "float16": 16,
    "float32": 32,
    "float64": 64,
    "int32": 32,
    "int64": 64,
    "float8_e4m3fn": 8,
    "float4_e2m1fn_x2": 4,
}


class Input(NamedTuple):
    """One operand. With a format it is E4M3 or FP4, and any blocks lie along `axis`; without one it is of `element`."""

    shape: tuple[int, ...]
    format: str | None = None
    axis: int = -1
    element: str = "bfloat16"

    @property
    def dtype(self) -> str:
        if self.format is None:
            return self.element
        return "float4_e2m1fn_x2" if self.format.endswith("fp4") else "float8_e4m3fn"

    @property
    def bytes(self) -> int:
        """Without the scales."""
        return math.prod(self.shape) * _BITS[self.dtype] // 8


def random_operand(spec: Input, generator: torch.Generator, mean: float = 0) -> Any:
    """Normal, with unit variance."""
    x = torch.empty(spec.shape, device=generator.device).normal_(mean, generator=generator)
    if spec.format is None:
        return x.to(getattr(torch, spec.element))
    if spec.format != "fp8_tensor":
        return sb.quantize(x, spec.format, axis=spec.axis)
    scale = x.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return sb.Quantized((x / scale).to(torch.float8_e4m3fn), scale, spec.format)


def values(operand: Any) -> torch.Tensor:
    """In FP64."""
    if not isinstance(operand, sb.Quantized):
        return torch.Tensor.double(operand)
    if operand.format == "fp8_tensor":
        return torch.Tensor.double(operand.data).mul_(operand.scale)
    return torch.Tensor.double(operand.dequantize())  # through FP32, which is far finer than any tolerance


def tensors(value: Any) -> list[torch.Tensor]:
    """Those in an operand or a result."""
    if isinstance(value, sb.Quantized):
        return tensors((value.data, value.scale, value.global_scale))
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def worst_error(out: Any, reference: torch.Tensor | tuple[torch.Tensor, ...]) -> float:
    """The worst relative error of a row, along the reference's last axis. A norm over all would hide one bad tile.

    Integers must be equal. A tuple's error is that of its worst member.
    """
    if isinstance(reference, tuple):
        errors = [worst_error(*pair) for pair in zip(out, reference, strict=True)]
        return math.nan if any(map(math.isnan, errors)) else max(errors)
    if not reference.is_floating_point():
        return 0.0 if (out.reshape(reference.shape) == reference).all() else math.inf
    distance = (values(out).reshape(reference.shape) - reference).norm(dim=-1)
    return float(torch.where(distance == 0, 0, distance / reference.norm(dim=-1)).max())
