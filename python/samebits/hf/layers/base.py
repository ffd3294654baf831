"""How a module takes another forward pass, and what those passes share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad

from samebits.hf.custody import Custodian
from samebits.hf.support import refusal
from samebits.runtime import Kernel


class Setting(NamedTuple):
    """What a module's kernels depend on, beside its shapes."""

    dtype: str  # of the activations
    format: str | None  # of its weights
    chunked: bool


class Replacement(Custodian):
    """A stock module takes a subclass of this and of its own class. So its parameters, hooks and ties all stay.

    Attributes:
        reads: The attributes of the module and of its config that the stock pass may read, and that ours accounts for.
            None if the stock pass stays.
    """

    stock: ClassVar[type[nn.Module]]
    reads: ClassVar[frozenset[str] | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Code such as `type(module)(config)` gets a stock module, since nothing has planned for the new one."""
        self.__class__ = self.stock  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[Kernel]:
        """Those that a module may run once replaced. Raises if the operators refuse its shapes."""
        return []

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle can't find a class that was made at run time by its name."""
        return _blank, type(self).__bases__, self.__getstate__()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@functools.cache
def combined(replacement: Any, stock: type) -> type[Replacement]:
    """A class that keeps the stock pass keeps the stock name too: transformers saves it, and looks things up by it."""
    if replacement.reads is None:
        return type(stock.__name__, (replacement, stock), {"stock": stock, "__module__": stock.__module__})
    return type(f"Samebits{stock.__name__}", (replacement, stock), {"stock": stock})


def replace(module: nn.Module, replacement: type[Replacement]) -> None:
    if not isinstance(module, replacement):
        bases: tuple[type, type] = replacement, stock_class(module)
        module.__class__ = combined(*bases)


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module.stock if isinstance(module, Replacement) else type(module)


def _blank(replacement: type, stock: type) -> Replacement:
    return object.__new__(combined(replacement, stock))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _NoBackward(torch.autograd.Function):
    """Lets a forward pass run with gradients on. A detached result would make `backward` silently wrong."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        return call()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise refusal("gradients: its kernels have no backward pass; call samebits.hf.unpatch(model) to train")


def check_no_tangents() -> None:
    """A tangent may ride on any input or weight, also under `no_grad`, and a kernel would drop it."""
    if forward_ad._current_level >= 0:
        raise refusal("forward-mode gradients: its kernels carry no tangent; call samebits.hf.unpatch(model) first")


def run(operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
    check_no_tangents()
    if not torch.is_grad_enabled():
        return operator(*args, **options)
    tensors = (value for value in (*args, *options.values()) if isinstance(value, torch.Tensor))
    return _NoBackward.apply(functools.partial(operator, *args, **options), *tensors)  # type: ignore[no-untyped-call]


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's CPU kernel has one formula for vector lanes and another for the tail, so there we look values up."""
    return x.sigmoid() if x.is_cuda else _sigmoids(x.dtype)[x.view(torch.uint16).int()]


@functools.cache
def _sigmoids(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(2**16, device="cpu").to(torch.uint16).view(dtype).double().sigmoid().to(dtype)
