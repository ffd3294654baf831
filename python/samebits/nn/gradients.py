"""Lets a forward pass run with gradients on, and refuses to differentiate it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


class _NoBackward(torch.autograd.Function):
    """A detached result would make `backward` silently wrong."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        return call()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise ValueError("samebits computes no gradients; to train a patched model, call samebits.hf.unpatch(model)")


def check_no_tangents() -> None:
    """A tangent may ride on any input or weight, also under `no_grad`, and a kernel would drop it."""
    if forward_ad._current_level >= 0:
        raise ValueError("samebits computes no forward-mode gradients; call samebits.hf.unpatch(model) first")


def run(operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
    check_no_tangents()
    if not torch.is_grad_enabled():
        return operator(*args, **options)
    tensors = (value for value in (*args, *options.values()) if isinstance(value, torch.Tensor))
    return _NoBackward.apply(functools.partial(operator, *args, **options), *tensors)  # type: ignore[no-untyped-call]
