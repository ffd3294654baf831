"""Records a call for autograd, by the `Derivative` that its operator's module declares."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from samebits.ops.registry import DERIVATIVES, EXTENSION, OPERATORS, ROUTE, NoGradientError, Route

DESTINATIONS = "out", "residual_out"


def record_call(name: str, values: tuple[Any, ...]) -> Any:
    """The extension calls this in place of running, when it meets a tensor that requires a gradient."""
    names = inspect.signature(OPERATORS[name].function).parameters
    return record(name, dict(zip(names, values, strict=True)), EXTENSION)


def record(name: str, arguments: dict[str, Any], route: Route) -> Any:
    """Returns what the operator's function does. Both passes call operators by this route."""
    if torch._C._are_functorch_transforms_active():
        raise ValueError(f"{name} can't run under a transform of torch.func; use backward() or torch.autograd.grad")
    wanted = [key for key, x in _tensors_in(arguments) if x.requires_grad]
    inputs = DERIVATIVES[name].inputs if name in DERIVATIVES else ()
    for key in wanted:
        if key not in inputs:
            raise NoGradientError(f"{key} requires grad, and {name} has no gradient for it; use torch.no_grad()")
    for key in DESTINATIONS:
        if arguments.get(key) is not None:
            raise NoGradientError(f"{wanted[0]} requires grad, so {name} takes no {key}; use torch.no_grad()")
    return _Recorded.apply(name, route, arguments, wanted, *(arguments[key] for key in wanted))  # type: ignore[no-untyped-call]


def _fields_of(value: Any) -> dict[str, Any]:
    """Those of a dataclass that holds tensors, such as a `Quantized`. Any other value has none."""
    names = (field.name for field in dataclasses.fields(value)) if dataclasses.is_dataclass(value) else ()
    fields = {name: getattr(value, name) for name in names}
    return fields if any(isinstance(each, torch.Tensor) for each in fields.values()) else {}


def _tensors_in(values: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The parts of a `Quantized` are named as in `b.scale`."""
    for key, value in values.items():
        if fields := _fields_of(value):
            yield from _tensors_in({f"{key}.{name}": each for name, each in fields.items()})
        elif isinstance(value, torch.Tensor):
            yield key, value


@contextlib.contextmanager
def taking(route: Route) -> Iterator[None]:
    token = ROUTE.set(route)
    try:
        yield
    finally:
        ROUTE.reset(token)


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


class _Hollow(NamedTuple):
    """Such a dataclass, with `None` for its tensors."""

    cls: type
    fields: dict[str, Any]


def _without_tensors(value: Any) -> Any:
    """Autograd alone holds the tensors, so that checkpointing can drop them and a write to one is noticed."""
    if fields := _fields_of(value):
        return _Hollow(type(value), {name: _without_tensors(each) for name, each in fields.items()})
    return None if isinstance(value, torch.Tensor) else value


def _with_tensors(key: str, value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, _Hollow):
        return value.cls(**{name: tensors.get(f"{key}.{name}", each) for name, each in value.fields.items()})
    return tensors.get(key, value)
