"""How a Python parameter becomes arguments of a PyTorch operator, which takes no objects and no unions.

The first of them has the parameter's name. Any others are named `parameter__part`.
"""

import dataclasses
import inspect
import typing
from typing import Any, Literal

import torch

from samebits._frameworks import dtype_name
from samebits.ops.options import Tuning


class Kind:
    """A parameter that is one argument."""

    parts: tuple[tuple[str, str, Any], ...] = ()  # each further argument's name, type and default

    def __init__(self, type: str) -> None:
        self.type = type

    def split(self, value: Any) -> tuple[Any, ...]:
        return (value,)

    def join(self, *values: Any) -> Any:
        return values[0]


class _Object(Kind):
    """A dataclass, such as `Quantized` or `Activation`. Its first field may also come alone, as an array or a name."""

    def __init__(self, cls: Any, optional: str) -> None:
        first, *rest = dataclasses.fields(cls)
        self._names = tuple(field.name for field in (first, *rest))
        self._class, self._wraps_tensor = cls, first.type is Any
        super().__init__(_type_of(first.name, first.type) + optional)
        self.parts = tuple(
            (field.name, _type_of(field.name, field.type) + "?", None)
            if field.default is dataclasses.MISSING
            else (field.name, _type_of(field.name, field.type), field.default)
            for field in rest
        )

    def split(self, value: Any) -> tuple[Any, ...]:
        is_whole = isinstance(value, self._class)
        return tuple(getattr(value, name) for name in self._names) if is_whole else (value,)

    def join(self, *values: Any) -> Any:
        parts = (value for value, (*_, default) in zip(values[1:], self.parts, strict=True) if default is None)
        if values[0] is None or (self._wraps_tensor and all(value is None for value in parts)):
            return values[0]
        return self._class(**dict(zip(self._names, values, strict=True)))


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
        return (None if value is None else torch_dtype(value),)


def torch_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, dtype if isinstance(dtype, str) else dtype_name(dtype))


_PLAIN = {Any: "Tensor", bool: "bool", float: "float", int: "SymInt", str: "str"}


def _members(annotation: Any) -> tuple[set[Any], str]:
    """The types of a union less `None`, and "?" if it has that too. `Array` and `DType` are both `Any`."""
    members = {str} if typing.get_origin(annotation) is Literal else set(typing.get_args(annotation) or [annotation])
    return members - {type(None)}, "?" if type(None) in members else ""


def _type_of(name: str, annotation: Any) -> str:
    (member,), optional = _members(annotation)
    return "int" if name == "axis" else _PLAIN[member] + optional


def kind_of(parameter: inspect.Parameter) -> Kind:
    members, optional = _members(parameter.annotation)
    if parameter.name.endswith("_dtype"):
        return _DType("ScalarType?")
    if parameter.name == "window":
        return _Window("SymInt?")
    if Tuning in members:
        return _Tuning("int[]?")
    if cls := next(filter(dataclasses.is_dataclass, members), None):
        return _Object(cls, optional)
    if Any in members and len(members) > 1:
        return _NumberOrTensor("Scalar?")
    return Kind(_type_of(parameter.name, parameter.annotation))


def declaration(name: str, type: str, default: Any, *, written: bool) -> str:
    """One argument of a schema. Each tensor that is written is an alias set of its own."""
    if written:
        type = type.replace("Tensor", f"Tensor({name}!)")
    if default is inspect.Parameter.empty:
        return f"{type} {name}"
    return f"{type} {name}={'long' if type == 'ScalarType?' and default == 'int64' else repr(default)}"
