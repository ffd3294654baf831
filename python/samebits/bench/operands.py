"""Random operands, and a result's distance from a reference."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import samebits as sb
from samebits.bench.lazy import torch
from samebits.reference import values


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
        """Without the scales. A type's name gives its bits first."""
        return math.prod(self.shape) * int(re.findall(r"\d+", self.dtype)[0]) // 8


def random_operand(spec: Input, generator: torch.Generator, mean: float = 0) -> Any:
    """Normal, with unit variance."""
    x = torch.empty(spec.shape, device=generator.device).normal_(mean, generator=generator)
    return _encoded(x, spec)


def shape_only(spec: Input) -> Any:
    """For use inside `runtime.plan`."""
    return _encoded(torch.empty(spec.shape, device="meta"), spec)


def _encoded(x: torch.Tensor, spec: Input) -> Any:
    return sb.quantize(x, spec.format, axis=spec.axis) if spec.format else x.to(getattr(torch, spec.element))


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
