"""Sends a call to the extension, or into the graph that `torch.compile` is tracing, without importing PyTorch."""

from collections.abc import Callable
from typing import Any

from samebits.ops.registry import ROUTE


def routed(name: str) -> Callable[..., Any]:
    """The extension's function, which takes the public function's arguments in their order."""
    return ROUTE.get()[name]


def _routed_while_tracing(name: str) -> Callable[..., Any]:
    from samebits.torch_ops import library  # the tracer runs an import for real, and this one defines the operators

    return library.STAND_INS[name]


# The tracer reads this function in place of the other, so an eager call never has to ask whether it is being traced.
routed._torchdynamo_inline = _routed_while_tracing  # type: ignore[attr-defined]
