"""How a Python parameter becomes arguments of a PyTorch operator, which takes no objects and no unions.

The first of them has the parameter's name. Any others are named `parameter__part`.
"""

import dataclasses
import inspect
import typing
from typing import Any, Literal

import torch

from samebits import Activation, Quantized, Tuning
from samebits._frameworks import dtype_name


class Kind:
    """A parameter that is one argument."""

    parts: tuple[tuple[str, str, Any], ...] = ()  # each further argument's name, type and default

    def __init__(self, type: str) -> None:
        self.type = type

    def split(self, value: Any) -> tuple[Any, ...]:
        return (value,)

    def join(self, *values: Any) -> Any:
        return values[0]


class _Operand(Kind):
    parts = (
        ("scale", "Tensor?", None),
        ("format", "str?", None),
        ("axis", "int", -1),
        ("global_scale", "Tensor?", None),
    )

    def split(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Quantized):
            return value.data, value.scale, value.format, value.axis, value.global_scale
        return (value,)

    def join(self, *values: Any) -> Any:
        data, scale, format, axis, global_scale = values
        if format is None and scale is None and global_scale is None:
            return data
        return Quantized(data, scale, format, axis=axis, global_scale=global_scale)


class _Activation(Kind):
    parts = (
        ("slope", "float", 1.0),
        ("limit", "float?", None),
        ("up_offset", "float", 0.0),
        ("interleaved", "bool", False),
    )

    def split(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Activation):
            return value.kind, value.slope, value.limit, value.up_offset, value.interleaved
        return (value,)

    def join(self, *values: Any) -> Any:
        kind, slope, limit, up_offset, interleaved = values
        if kind is None:
            return None
        return Activation(kind, slope=slope, limit=limit, up_offset=up_offset, interleaved=interleaved)


class _NumberOrTensor(Kind):
    parts = (("tensor", "Tensor?", None),)

    def split(self, value: Any) -> tuple[Any, ...]:
        return (None, value) if isinstance(value, torch.Tensor) else (value,)

    def join(self, *values: Any) -> Any:
        number, tensor = values
        return number if tensor is None else tensor


class _Window(Kind):
    parts = (("right", "SymInt?", None),)

    def split(self, value: Any) -> tuple[Any, ...]:
        left, right = (None, None) if value is None else value
        return left, right

    def join(self, *values: Any) -> Any:
        return values


_TUNED_NUMBERS = tuple(field.name for field in dataclasses.fields(Tuning) if field.name != "scheduler")


class _Tuning(Kind):
    parts = (("scheduler", "str?", None),)

    def split(self, value: Any) -> tuple[Any, ...]:
        return (None,) if value is None else ([getattr(value, name) for name in _TUNED_NUMBERS], value.scheduler)

    def join(self, *values: Any) -> Any:
        numbers, scheduler = values
        if numbers is None and scheduler is None:
            return None
        return Tuning(**dict(zip(_TUNED_NUMBERS, numbers or (), strict=False)), scheduler=scheduler)


class _DType(Kind):
    def split(self, value: Any) -> tuple[Any, ...]:
        if value is None or isinstance(value, torch.dtype):
            return (value,)
        return (getattr(torch, value if isinstance(value, str) else dtype_name(value)),)


_PLAIN = {Any: "Tensor", bool: "bool", float: "float", int: "SymInt", str: "str"}


def kind_of(parameter: inspect.Parameter) -> Kind:
    """Reads the annotation, in which `Array` and `DType` are both `Any`."""
    annotation = parameter.annotation
    if typing.get_origin(annotation) is Literal:
        return Kind("str")
    members = set(typing.get_args(annotation) or [annotation])
    optional = "?" if type(None) in members else ""
    members.discard(type(None))
    if parameter.name.endswith("_dtype"):
        return _DType("ScalarType?")
    if parameter.name == "window":
        return _Window("SymInt?")
    if parameter.name == "axis":
        return Kind("int")
    if Quantized in members:
        return _Operand(f"Tensor{optional}")
    if Activation in members:
        return _Activation(f"str{optional}")
    if Tuning in members:
        return _Tuning("int[]?")
    if Any in members and len(members) > 1:
        return _NumberOrTensor("Scalar?")
    (member,) = members
    return Kind(_PLAIN[member] + optional)


def declaration(name: str, type: str, default: Any, *, written: bool) -> str:
    """One argument of a schema. Each tensor that is written is an alias set of its own."""
    if written:
        type = type.replace("Tensor", f"Tensor({name}!)")
    if default is inspect.Parameter.empty:
        return f"{type} {name}"
    return f"{type} {name}={'long' if type == 'ScalarType?' and default == 'int64' else repr(default)}"
