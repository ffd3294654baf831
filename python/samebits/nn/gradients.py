"""Lets a forward pass run with gradients on, also through calls that have none, such as those that write a cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from samebits.ops.registry import NoGradientError


class _NoBackward(torch.autograd.Function):
    """A detached result would make `backward` silently wrong."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], reason: str, *tensors: torch.Tensor) -> Any:
        ctx.reason = reason
        return call()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise NoGradientError(f"samebits computes no gradients for this forward pass: {ctx.reason}")


def check_no_tangents() -> None:
    """A tangent may ride on any input or weight, also under `no_grad`, and a kernel would drop it."""
    if forward_ad._current_level >= 0:
        raise ValueError("samebits computes no forward-mode gradients; call samebits.hf.unpatch(model) first")


def run(operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
    check_no_tangents()
    if not torch.is_grad_enabled():
        return operator(*args, **options)
    try:
        return operator(*args, **options)
    except NoGradientError as error:
        reason = str(error)
    tensors = (value for value in (*args, *options.values()) if isinstance(value, torch.Tensor))
    return _NoBackward.apply(functools.partial(operator, *args, **options), reason, *tensors)  # type: ignore[no-untyped-call]
