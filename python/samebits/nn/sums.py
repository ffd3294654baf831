"""A sum and a broadcast along the last axis, each of which is the other's derivative.

PyTorch's sums, also those behind its broadcasts, choose their order by the tensor's shape and the device.
"""

from typing import Any

import torch

import samebits as sb


def total(x: torch.Tensor) -> Any:
    """`[..., 1]`: each row's sum, in an order that only its length decides."""
    return _Total.apply(x)  # type: ignore[no-untyped-call]


def spread(x: torch.Tensor, width: int) -> Any:
    """`[..., width]`, as a view of `x [..., 1]`."""
    return _Spread.apply(x, width) if x.requires_grad else x.expand(*x.shape[:-1], width)  # type: ignore[no-untyped-call]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> Any:
        ctx.width = x.shape[-1]
        return sb.scan(x)[..., -1:].clone() if ctx.width else x.new_zeros(*x.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return spread(grad, ctx.width)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, width: int) -> Any:
        return x.expand(*x.shape[:-1], width)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return total(grad), None
