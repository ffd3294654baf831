"""Records a call for autograd, by the `Derivative` that its operator's module declares."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from samebits.ops import routing
from samebits.ops.quantize import Quantized
from samebits.ops.registry import DERIVATIVES, OPERATORS, NoGradientError

DESTINATIONS = "out", "residual_out"
_PARTS = "data", "scale", "global_scale"


def record_call(name: str, values: tuple[Any, ...]) -> Any:
    """The extension calls this in place of running, when it meets a tensor that requires a gradient."""
    names = inspect.signature(OPERATORS[name].function).parameters
    return record(name, dict(zip(names, values, strict=True)), routing.EXTENSION)


def record(name: str, arguments: dict[str, Any], route: routing.Route) -> Any:
    """Returns what the operator's function does. Both passes call operators by this route."""
    wanted = [key for key, x in _tensors_in(arguments) if x.requires_grad]
    inputs = DERIVATIVES[name].inputs if name in DERIVATIVES else ()
    for key in wanted:
        if key not in inputs:
            raise NoGradientError(f"{key} requires grad, and {name} has no gradient for it; use torch.no_grad()")
    for key in DESTINATIONS:
        if arguments.get(key) is not None:
            raise NoGradientError(f"{wanted[0]} requires grad, so {name} takes no {key}; use torch.no_grad()")
    return _Recorded.apply(name, route, arguments, wanted, *(arguments[key] for key in wanted))  # type: ignore[no-untyped-call]


def _tensors_in(values: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The parts of a `Quantized` are named as in `b.scale`."""
    for key, value in values.items():
        if isinstance(value, Quantized):
            yield from _tensors_in({f"{key}.{part}": getattr(value, part) for part in _PARTS})
        elif isinstance(value, torch.Tensor):
            yield key, value


@contextlib.contextmanager
def taking(route: routing.Route) -> Iterator[None]:
    token = routing.ROUTE.set(route)
    try:
        yield
    finally:
        routing.ROUTE.reset(token)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, route: Any, arguments: Any, wanted: list[str], *_: torch.Tensor) -> Any:
        with taking(route):
            result, kept = DERIVATIVES[name].forward(frozenset(wanted), **arguments)
        kept = {key: value for key, value in kept.items() if key != "workspace"}
        tensors = dict(_tensors_in(kept))
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        ctx.call = name, route, wanted, list(tensors), {key: _without_tensors(value) for key, value in kept.items()}
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        name, route, wanted, saved, kept = ctx.call
        if torch.is_grad_enabled():
            raise ValueError(f"{name} has no second derivative, so its backward pass can't run with create_graph=True")
        found: Mapping[str, Any] = {}
        if any(gradient is not None for gradient in gradients):
            tensors = dict(zip(saved, ctx.saved_tensors, strict=True))
            kept = {key: _with_tensors(key, value, tensors) for key, value in kept.items()}
            with taking(route):
                found = DERIVATIVES[name].backward(frozenset(wanted), *gradients, **kept)
        return None, None, None, None, *map(found.get, wanted)


class _Hollow(dict[str, Any]):
    """The fields of a `Quantized` that are not tensors."""


def _without_tensors(value: Any) -> Any:
    """Autograd alone holds the tensors, so that checkpointing can drop them and a write to one is noticed."""
    if isinstance(value, Quantized):
        return _Hollow({each.name: _without_tensors(getattr(value, each.name)) for each in dataclasses.fields(value)})
    return None if isinstance(value, torch.Tensor) else value


def _with_tensors(key: str, value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, _Hollow):
        return Quantized(**{part: tensors.get(f"{key}.{part}", each) for part, each in value.items()})
    return tensors.get(key, value)
