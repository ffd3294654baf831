"""The straight-through estimator: a product's input is quantized forward, and quantization is the identity backward."""

from collections.abc import Callable
from typing import Any

import torch

from samebits.ops import registry
from samebits.ops.quantize import Quantized
from samebits.torch_ops import autograd, library

_PRODUCTS = "gemm", "grouped_gemm", "merged_gemm", "moe"


def straight_through(
    operator: Callable[..., Any], x: torch.Tensor, quantized: Quantized | torch.Tensor, *args: Any, **options: Any
) -> Any:
    """Returns `operator(quantized, *args, **options)`, and gives `x` the gradient of that first operand.

    Args:
        operator: `gemm`, `grouped_gemm`, `merged_gemm` or `moe`.
        x: It is not read.
        quantized: What `x.detach()` was quantized to.
    """
    name = operator.__name__
    if name not in _PRODUCTS:
        raise ValueError(f"operator is {name}; it must be one of {', '.join(_PRODUCTS)}")
    if tuple(x.shape) != tuple(quantized.shape):
        raise ValueError(f"x has shape {list(x.shape)} and quantized has {list(quantized.shape)}; they must agree")
    if not (torch.is_grad_enabled() and x.requires_grad):
        return operator(quantized, *args, **options)

    # A compiled graph holds no objects, so the arguments travel as they do to `torch.ops.samebits`.
    declared = library.OPERATORS[name]
    given = dict(zip(declared.names, (quantized, *args), strict=False)) | options
    flat: dict[str, Any] = {}
    for parameter, kind, parts in declared.out.parameters:
        if parameter in given:
            flat.update(zip(parts, kind.split(given.pop(parameter)), strict=False))
    if unknown := given.keys() - {"workspace"}:
        raise TypeError(f"{name} has no parameter {min(unknown)}")
    return _record(name, torch.compiler.is_compiling(), x, flat)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _record(name: str, is_traced: bool, x: torch.Tensor, flat: dict[str, Any]) -> Any:
    declared = library.OPERATORS[name]
    arguments = dict.fromkeys(declared.names) | declared.out._arguments((), flat)
    first = declared.names[0]
    route = library.STAND_INS if is_traced else registry.EXTENSION
    return autograd.record(name, arguments | {first: x, "quantized": arguments[first]}, route)
